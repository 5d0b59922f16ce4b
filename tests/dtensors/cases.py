"""Python to run on two matrices of one shape, `a` and `b`. What a line leaves in `a`, `b` and `r` is compared."""

READS = """
r = a.sum().item(), float(a.mean()), a.norm().item(), int(a.argmax()), a.max().item(), a.min().item()
r = bool((a == a.max()).any()), bool((a < a.max()).all()), bool((a / (a - a.min())).isinf().any())
r = f"{a.sum():.3f} {a.abs().max()} {(a > 0).sum():d}", a.tolist(), a.sum().tolist(), a.sum(0).tolist()
r = torch.equal(a, b), torch.equal(a, a.clone()), torch.allclose(a, b), torch.allclose(a, a + 1e-9)
r = a.sum() > b.max(), a.sum() + 3, 3 - a.sum(), a.sum() + b.mean(), a.sum() * b.sum(), max(a.sum(), b.max()).item()
r = a.norm() + b.norm(), a.norm() ** 2, a.norm().clamp(min=0.1), a.sum().long(), a.sum().detach().numpy().item()
r = torch.tensor([a.norm(), b.sum()]), torch.stack([a.norm(), b.norm(), a.sum()]).norm(), sum([a.sum(), b.sum()])
r = [torch.linalg.vector_norm(a, order) for order in (0, 1, 3, -1, inf, -inf)], a.norm(dim=0), a.norm(1, 1, True)
r = [torch._foreach_norm([a, b, a[0], b.sum()], order) for order in (1, 2, inf)], torch._foreach_max([a, b])
r = a.sum(0), a.sum(-1, keepdim=True), a.mean(0), a.mean((0, 1)), a.sum([]), a.sum(dtype=torch.float64), a.long().sum()
r = a.amax(0), a.amin(1), a.max(0), a.min(1), a.argmin(0), a.argmax(1), a.argmax(keepdim=True), torch.aminmax(a)
r = (a > 0).any(0), (a > 0).all(1), (a > 0).count_nonzero(), (a > 0).sum(0), torch.any(a > 0, dim=()), a.relu().any()
r = a.var(), a.std(0, correction=0), torch.var_mean(a, [1]), a.prod(0), a.logsumexp(0), a.median(), a.median(1)
r = (a * 30000).half().mean(), a.bfloat16().sum(), a.quantile(0.3), a.sort(stable=True), a.nansum(1), a.histc(4)
x = torch.where(a == a.min(), nan, a); r = x.max(), x.amin(0), x.norm(inf), x.isnan().any(), x.isfinite().all()
r = a + 3, a + b, a - b, a * b, a / b, 2 / a, a**2, a.exp(), a.abs().sqrt(), -a, a.sign(), a // b, a.clamp(max=b)
r = a > b, a == 0, a.long(), a.bool(), a.half(), a.to(b.double()), torch.where(a > 0, a, b), torch.maximum(a, b)
r = a + b[0], a[:1] * b, a[:, :1] - b[:1], a + b.sum(), a.masked_fill(b > 0, 1), a.lerp(b, 0.3), a.frexp()
r = a * torch.arange(a.shape[1]), torch.ones(a.shape) - a, torch.tensor(2.0) * a, torch.tensor([2.0]) * a
r = torch.zeros_like(a), torch.ones_like(a), torch.full_like(a, 2), a.new_ones(a.shape), a.new_full((3,), 2)
r = a @ b.T, a.T @ b, a @ b[0], a[:, 0] @ b, a[0] @ b[0], torch.addmm(a, a @ b.T, b), a[None] @ b.T[None]
r = F.linear(a, b, b[:, 0]), torch.einsum("ij,kj->ik", a, b), torch.outer(a[0], b[0]), torch.linalg.svdvals(a)
r = a.softmax(0), a.log_softmax(1), a.cumsum(0), a.cumsum(1), a.sort(0), a.sort(), a.topk(1, 0), a.topk(2), a.cummax(0)
r = a.tril(), a.triu(1), a.roll(1, 0), a.flip(0), a.repeat(2, 1), F.pad(a, (1, 0, 1, 1)), a.diag(), a.trace(), a.diff()
r = torch.cat([a, b]), torch.cat([a, b[:, :1]], 1), torch.stack([a, b], 1), torch.stack([a, b], -1)
r = a[0], a[-1, -1], a[1:], a[:, 1:], a[::2], a[..., None], a[:0], a[[0, -1]], a[:, [1, 0]], a[b > 0], list(a)
r = a.gather(1, b.argsort(1)), a.gather(0, b.argsort(0)), a.gather(1, b.argsort(1)[:1]), a.scatter(1, b.argsort(1), b)
r = torch.tensor(a), torch.as_tensor(a), torch.tensor([a.argmax(), b.argmin()]), list(range(99))[a.argmax()]
r = a.nonzero(), (a > 0).unique(), a.index_select(0, torch.tensor([0, 0])), F.embedding(torch.tensor([0]), a)
r = a.view(-1), a.T.reshape(-1), a.view(a.shape[::-1]), a.view(1, -1, 1), a[None].squeeze(), a.squeeze(), a.squeeze(0)
r = a.chunk(2), a.chunk(2, 1), a.split([1, a.shape[1] - 1], 1), a.unbind(1), a.unfold(1, 2, 1), a.diagonal()
r = a.expand(2, -1, -1), a[:1].expand(4, -1).sum(0), a[None].permute(2, 0, 1), a.view(torch.int32), a.view(torch.uint8)
z = torch.complex(a, b); r = z.conj() * z, z.sum(), z.norm(), z.conj().sum(0), z.mH @ z, z.conj().imag, z.mH[0] + 1
r = F.cross_entropy(a, b.argmax(1)), F.cross_entropy(a, b.argmax(1), b[0].abs(), ignore_index=0, label_smoothing=0.1)
r = F.mse_loss(a, b), F.l1_loss(a, b), F.binary_cross_entropy_with_logits(a, b.sigmoid()), F.huber_loss(a, b)
r = F.cross_entropy(a.T[None], b.argmax(1)[None]), F.binary_cross_entropy(a.sigmoid(), b.sigmoid(), reduction="sum")
r = F.layer_norm(a, a.shape[1:]), F.normalize(a, dim=0), F.cosine_similarity(a, b), F.conv1d(a[None], b[None, :, :2])
r = F.gelu(a), F.silu(a), F.leaky_relu(a), F.softplus(a), F.elu(a), a.tanh(), F.dropout(a), a.renorm(2, 0, 0.1)
r = torch.randn_like(a), torch.rand_like(a), torch.bernoulli(a.sigmoid()), torch.multinomial(a.abs(), 1)
r = nn.utils.parameters_to_vector([a, b])
""".strip().splitlines()

WRITES = """
a[:2].zero_(); b[:, 1:].fill_(7)
a[0] = 1; a[-1, -1] = 5; a[:, 1] = b[:, 0]; b[::2] = a[::2]; b[...] *= 2
a[[0, -1]] = 0; b[:, torch.tensor([1])] = 2; a[b > 0] = 4; b[a > 0] *= 2; a[:, 0][0] += 1
a.view(-1)[1:4] = 9; b.flatten()[::3].neg_(); a.T[1].mul_(2); b.view(b.shape[::-1])[0].add_(1)
a.fill_diagonal_(8); b.diagonal().mul_(3); b.T.fill_diagonal_(1)
a.index_fill_(0, torch.tensor([0]), 3); b.index_add_(1, torch.tensor([1, 1]), a[:, :2]); a.scatter_(0, b.argsort(0), b)
a.add_(1); a.mul_(b); b.clamp_(min=0); b.sub_(a, alpha=2); a.abs_().sqrt_(); b.fill_(2); a.div_(a.norm())
a += b; b -= 1; a *= 2; b.copy_(a[:1]); a.masked_fill_(b > 0, 0); b.addcmul_(a, a); a.tril_(); b.cumsum_(0); a.pow_(2)
a.zero_(); b.add_(b); a.add_(b, alpha=2); a.add_(b.sum())
a.copy_(torch.ones(a.shape).cumsum(0)); b.mul_(torch.arange(b.shape[1])); a.fill_(b.max())
r = torch.zeros(a.shape); r.copy_(a); r += b.sum(); r[0] = b[0]
torch.add(a, 1, out=b); torch.mul(a[0], 2, out=a[-1]); torch.cumsum(b, 0, out=a); torch.sum(a, 0, out=b[0])
r = torch.empty(0); torch.add(a, b, out=r); torch.mm(a @ a.T, a, out=b)
a.data = a.data - b; b.data = b.data * 2; a.data.mul_(2); b.data[0] = 3; a.data += 1
a.data = torch.ones(a.shape).cumsum(1); b.data = b.data.double(); r = a + b
old = a.data; a.data = b.data.clone(); r = a.clone(); a.add_(1); a.data = old
a.data = a.data[:, :2].clone(); b.data = b.data.sum(0)
nn.utils.vector_to_parameters(nn.utils.parameters_to_vector([b, a]) * 2, [a, b])
r = a[:1]; a.mul_(2); r.add_(1); a.data.add_(b)
x, y = a[:1], a[:, :2].T[0]; x.zero_(); y.add_(1); x.mul_(3); r = x, y
x = a[0]; y = x[1:]; a.T.add_(1); y.mul_(2); r = x
x = a[:1]; torch._foreach_mul_([a, b], 2); r = x.clone(); x.detach().data.add_(1)
for row in a: row.div_(row.norm())
for part in (*a.chunk(2), *b.split(1, 1)): part.add_(part.sum())
torch._foreach_add_([a[:1], a[1:], b], 1); torch._foreach_mul_([a, b], [b, a.sum()]); torch._foreach_zero_([b[0]])
torch._foreach_addcdiv_([a], [b], [b], torch.tensor([2.0])); r = torch._foreach_lerp([a, b], [b, a], 0.5)
x = a[:1]; x.data = b[:1].clone(); x.add_(1); y = a[:1].clone(); y.squeeze_(0); y.add_(1); r = x, y
r = a.clone(); r.t_(); r.unsqueeze_(0); r.transpose_(0, 2); r.mul_(2)
r = copy.deepcopy([a, a.data]); a.zero_(); r[1].add_(1); r.append(copy.deepcopy(b[0]))
z = torch.complex(a, b); z.conj()[0].add_(1j); z.imag[:1].mul_(2); r = z
F.batch_norm(torch.stack([a[:, 1], a[:, 2]]), b[:, 0], b.abs()[:, 0], training=True)
nn.init.normal_(a); nn.init.uniform_(b)
nn.init.trunc_normal_(a); nn.init.kaiming_uniform_(b)
nn.init.orthogonal_(a); nn.init.eye_(b)
nn.init.xavier_normal_(b[:1]); nn.init.constant_(b[:, 1], 2)
a.bernoulli_(0.5); b.exponential_(generator=torch.Generator().manual_seed(1)); a[0].random_(9); a += torch.rand_like(a)
""".strip().splitlines()

# These may raise instead.
EITHER = """
r = a.numpy().tolist()
nn.init.sparse_(a, 0.5)
a.add_(torch.randn(a.shape))
a.set_(b.clone()); a.add_(1)
a.resize_(2); a.add_(1)
torch.add(a[0], 1, out=b.data); r = b.sum(); a = b = None
a[:, 1:].fill_diagonal_(3)
a[:, 1:][-1:].as_strided((1,), (1,)).zero_()
r = a.as_strided((2,), (1,), 1); r.zero_()
torch.aminmax(b, out=(a[0, 0], a[-1, -1]))
a.apply_(lambda number: number + 1)
r = torch.from_dlpack(a).sum()
r = a.to_sparse().to_dense()
""".strip().splitlines()
