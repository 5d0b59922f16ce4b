"""sentence-transformers' trainer gives the logs and the weights of the stock one under DDP."""

import functools

import pytest
import torch
import transformers

from tests.huggingface import jobs
from tests.huggingface.jobs import texts


def job(wrap, folder, loss, dropout=0.0, **changes):
    import sentence_transformers as st
    from datasets import Dataset
    from sentence_transformers.sentence_transformer import evaluation, losses

    path = folder.parent / "model"
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    parts = transformers.BertModel(transformers.BertConfig(vocab_size=67, **sizes)), jobs.tokenizer()
    jobs.on_first(lambda: path.exists() or [each.save_pretrained(path) for each in parts])
    model = st.SentenceTransformer(str(path), device="cpu")
    model.model_card_data.local_files_only = True
    made = {
        "negatives": lambda: losses.MultipleNegativesRankingLoss(model),
        "cached": lambda: losses.CachedMultipleNegativesRankingLoss(model, mini_batch_size=1),
        "softmax": lambda: losses.SoftmaxLoss(model, 16, 2),
    }[loss]()

    def data(count, seed):
        labels = {"label": [at % 2 for at in range(count)]} if loss == "softmax" else {}
        return Dataset.from_dict({"anchor": texts(count, seed), "positive": texts(count, seed + 1)} | labels)

    scores = [0.1, 0.9, 0.3, 0.5, 0.7]
    evaluator = evaluation.EmbeddingSimilarityEvaluator(texts(5, 4), texts(5, 5), scores, batch_size=2)
    args = jobs.arguments(folder, st.SentenceTransformerTrainingArguments, **changes)
    return wrap(st.SentenceTransformerTrainer)(model, args, data(13, 0), data(7, 2), made, evaluator)


JOBS = {
    "negatives": functools.partial(job, loss="negatives", batch_sampler="no_duplicates"),
    # Its second pass has to draw the dropout masks of its first.
    "cached": functools.partial(job, loss="cached", dropout=0.3),
    "softmax": functools.partial(job, loss="softmax"),
}


def _life(name, folder):
    jobs.check_life(JOBS[name], folder)


@pytest.mark.parametrize(("name", "ranks"), jobs.on_ranks(JOBS, {}))
def test_it_trains_evaluates_saves_resumes_and_loads_the_best(launch, tmp_path, name, ranks):
    launch(_life, name, tmp_path, ranks=ranks)
