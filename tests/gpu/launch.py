"""Run a script as one of torchrun's ranks: on a GPU that it may share, or on the CPU through the stand-ins.

torchrun --standalone --nproc-per-node 4 -m tests.gpu.launch gpu examples/train_gpt2.py --compile
torchrun --standalone --nproc-per-node 2 -m tests.gpu.launch cudnn examples/train_gpt2.py --dtype bfloat16
"""

import os
import runpy
import sys

from autoparallel.torchrun import take_gpu

if __name__ == "__main__":
    _, where, *sys.argv = sys.argv
    sys.path.insert(0, os.path.dirname(sys.argv[0]))  # as Python does for a script
    if where == "gpu":
        take_gpu(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
        runpy.run_path(sys.argv[0], run_name="__main__")
    else:
        from tests.gpu.stand_ins import cuda_kernels

        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        with cuda_kernels(where) as calls:
            runpy.run_path(sys.argv[0], run_name="__main__")
        print(f"stand-ins on rank {os.environ['RANK']}: {dict(calls)}")
