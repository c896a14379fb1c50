"""The methods whose state is as large as J, written out on one dense float64 matrix.

Each maps J, the losses and the tasks present to the weights and the direction.
"""

import torch


def onto_simplex(point):
    """By bisection on the level that is taken off every entry."""
    low, high = point.min() - 1, point.max()
    for _ in range(100):
        level = (low + high) / 2
        low, high = (level, high) if (point - level).clamp(min=0).sum() > 1 else (low, level)
    return (point - level).clamp(min=0)


class Dense:
    state = None

    def __call__(self, J, losses, present=None):
        losses = torch.as_tensor(losses, dtype=torch.float64)
        rows = torch.arange(len(J))[slice(None) if present is None else torch.tensor(present)]
        if self.state is None:
            self.state, self.steps = torch.zeros_like(J), 0
            self.shares = torch.full_like(losses, 1 / len(J))
        self.steps += 1
        weights = torch.zeros_like(losses)
        weights[rows], direction = self.step(J[rows], losses[rows], rows)
        return weights, direction


class DBMTL(Dense):
    def __init__(self, beta=0.9, beta_decay=0.0):
        self.beta, self.beta_decay = beta, beta_decay

    def step(self, J, losses, rows):
        beta = self.beta / self.steps**self.beta_decay
        M = self.state[rows] = beta * self.state[rows] + (1 - beta) * J / (losses[:, None] + 1e-8)
        norms = M.norm(dim=1, keepdim=True)
        return 1 / (losses + 1e-8), norms.max() * (M / (norms + 1e-8)).sum(0)


class MoCo(Dense):
    def __init__(self, beta=0.5, gamma=0.1, rho=0.0, max_norm=torch.inf):
        self.beta, self.gamma, self.rho, self.max_norm = beta, gamma, rho, max_norm

    def step(self, J, losses, rows):
        Y = self.state[rows] + self.beta / self.steps**0.5 * (J - self.state[rows])
        Y = self.state[rows] = Y / (Y.norm(dim=1, keepdim=True) / self.max_norm).clamp(min=1)
        joint = self.shares[rows].sum()
        weights = self.shares[rows] / joint
        slope = Y @ Y.T @ weights + self.rho * weights
        weights = onto_simplex(weights - self.gamma / self.steps**0.5 * slope)
        self.shares[rows] = joint * weights
        return weights, weights @ Y


class ExcessMTL(Dense):
    def __init__(self, lr=0.01, warmup=1):
        self.lr, self.warmup, self.early = lr, warmup, {}

    def step(self, J, losses, rows):
        self.state[rows] += J**2
        risks, factors = (J**2 / (self.state[rows] + 1e-7).sqrt()).sum(1), {}
        for task, risk in zip(rows.tolist(), risks, strict=True):
            if len(early := self.early.setdefault(task, [])) == self.warmup:
                factors[task] = (self.lr * risk / torch.stack(early).mean()).exp()
            elif risk > 0:
                early.append(risk)
        if ready := list(factors):
            raised = self.shares[ready] * torch.stack(list(factors.values()))
            self.shares[ready] = raised / raised.sum() * self.shares[ready].sum()
        weights = self.shares[rows] / self.shares[rows].sum()
        return weights, weights @ J


def dense_twin(name, make):
    """The formulas, with the arguments of the `partial` or class `make`."""
    return globals()[name](**getattr(make, "keywords", {}))
