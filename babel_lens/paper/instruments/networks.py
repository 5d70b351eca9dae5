"""The two larger students, and their training."""

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from babel_lens._jobs.progress import track

STEP_TOKENS = 1024
RATE = 1e-3


def mlp(inputs: int, outputs: int, positions: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, inputs // 2), nn.GELU(), nn.Linear(inputs // 2, outputs))


class Attention(nn.Module):
    """Learned positions and two causal blocks, a third as wide as the stream."""

    def __init__(self, inputs: int, outputs: int, positions: int) -> None:
        super().__init__()
        width = 4 * max(1, inputs // 24)
        self.enter, self.leave = nn.Linear(inputs, width), nn.Linear(width, outputs)
        self.positions = nn.Parameter(0.02 * torch.randn(positions, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 2 * width, 0, "gelu", batch_first=True, norm_first=True
            )
            for _ in range(2)
        )

    def forward(self, inputs: Float[Tensor, "row pos input"]) -> Float[Tensor, "row pos output"]:
        length = inputs.shape[1]
        x = self.enter(inputs) + self.positions[:length]
        causal = nn.Transformer.generate_square_subsequent_mask(length, x.device)
        for block in self.blocks:
            x = block(x, causal, is_causal=True)
        return self.leave(x)


@torch.enable_grad()
def train(
    net: nn.Module,
    inputs: Float[Tensor, "row pos input"],
    targets: Float[Tensor, "row pos output"],
    counted: Bool[Tensor, "row pos"],
    steps: int,
) -> nn.Module:
    """Adam on the squared error, with no weight decay and no early stopping, as in the paper."""
    optimiser = torch.optim.Adam(net.parameters())
    for step in track(range(steps), "training a student"):
        rows = torch.randint(len(inputs), (max(1, STEP_TOKENS // inputs.shape[1]),))
        optimiser.param_groups[0]["lr"] = RATE * min(1, 2 * (1 - step / steps))
        optimiser.zero_grad()
        (net(inputs[rows]) - targets[rows])[counted[rows]].square().mean().backward()
        optimiser.step()
    return net.requires_grad_(False)
