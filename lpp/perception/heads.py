"""Small networks on fixed features, and their training."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from lpp.perception.predictor import Log

_BATCH = 128
_MIN_STEPS = 60
_FILE = "head.safetensors"


class Ensemble(nn.Module):
    """Several two-layer MLPs on standardised features, run as one: [members, rows, outputs]."""

    def __init__(
        self, members: int, inputs: int, width: int, outputs: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.mean, self.std = nn.Buffer(torch.zeros(inputs)), nn.Buffer(torch.ones(inputs))
        shapes = [(inputs, width), (width, width), (width, outputs)]
        self.weights = nn.ParameterList(
            (2 * torch.rand(members, *s) - 1) / s[0] ** 0.5 for s in shapes
        )
        self.biases = nn.ParameterList(torch.zeros(members, 1, s[1]) for s in shapes)

    def forward(self, features: Tensor) -> Tensor:
        """`features` is [rows, inputs], or has other rows for each member."""
        (w0, w1, w2), (b0, b1, b2) = self.weights, self.biases
        x = ((features - self.mean) / self.std).expand(len(w0), -1, -1)
        x = F.gelu(F.layer_norm(torch.baddbmm(b0, x, w0), w0.shape[-1:]))
        x = F.gelu(torch.baddbmm(b1, F.dropout(x, self.dropout, self.training), w1))
        return torch.baddbmm(b2, x, w2)

    def learn(
        self, features: Tensor, targets: Tensor, loss: Callable[[Tensor, Tensor], Tensor], *,
        epochs: int, learning_rate: float, log: Log,
    ) -> None:  # fmt: skip
        """Each member sees the rows in an order of its own."""
        self.mean.copy_(features.mean(0))
        self.std.copy_(features.std(0, correction=0) + 1e-3)
        members, steps = len(self.weights[0]), max(_MIN_STEPS, epochs * len(features) // _BATCH)
        optimizer = torch.optim.AdamW(
            self.parameters(), learning_rate, weight_decay=1.0, fused=True
        )
        schedule = torch.optim.lr_scheduler.OneCycleLR(
            optimizer, learning_rate, steps, pct_start=0.1
        )
        passes = -(-steps * _BATCH // len(features))
        order = torch.rand(members, passes, len(features)).argsort(2).flatten(1)
        self.train()
        for rows in order.split(_BATCH, dim=1)[:steps]:
            value = loss(self(features[rows]), targets[rows])
            value.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            log({"loss": value.item()})
        self.eval().requires_grad_(False)

    def save(self, folder: Path) -> None:
        state = {k: v.half() if v.ndim == 3 else v for k, v in self.state_dict().items()}
        save_file(state, folder / _FILE)

    @classmethod
    def load(cls, folder: Path) -> "Ensemble":
        state = {key: value.float() for key, value in load_file(folder / _FILE).items()}
        with torch.device("meta"):
            head = cls(*state["weights.0"].shape, state["weights.2"].shape[2])  # type: ignore[call-arg]
        head.load_state_dict(state, assign=True)
        return head.eval().requires_grad_(False)
