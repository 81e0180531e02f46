import random

import pytest
import torch

from emdash_guard.studies.training import UNSCORED, Encoded, batches, response_loss
from tests.support.tiny_models import ARCHITECTURES, tiny_model


def example(prompt, response):
    return Encoded(prompt + response, [UNSCORED] * len(prompt) + response)


SYSTEM = [5, 6, 7, 8, 9, 10]
SHARED = [example([*SYSTEM, 20, 21], [30, 31, 32, 33]), example([*SYSTEM, 22], [34, 35])]
UNRELATED = [example([20], [30, 31, 32]), example([21, 22], [34])]
WINDOWED = ("mistral", "gemma2", "gemma3_text", "gpt_oss")


def plain_loss(model, batch):
    """Each row alone and whole, with logits everywhere."""
    logits = torch.cat([model(torch.tensor([row.tokens])).logits[0, :-1] for row in batch])
    labels = torch.tensor([label for row in batch for label in row.labels[1:]])
    return torch.nn.functional.cross_entropy(logits, labels)


@pytest.mark.parametrize(
    ("architecture", "batch"),
    [*((name, SHARED) for name in ARCHITECTURES), ("llama", UNRELATED), ("llama", SHARED[:1])],
)
def test_the_shortcuts_change_neither_loss_nor_gradient(architecture, batch):
    model = tiny_model(architecture, **{"sliding_window": 4} if architecture in WINDOWED else {})
    weights = list(model.parameters())
    quick, plain = response_loss(model, batch), plain_loss(model, batch)
    torch.testing.assert_close(
        (quick, torch.autograd.grad(quick, weights)),
        (plain, torch.autograd.grad(plain, weights)),
        atol=1e-4,
        rtol=1e-3,
    )


def test_batches_hold_every_example_once_beside_others_of_its_length():
    examples = [example([n], [2] * (40 if n % 2 else 5)) for n in range(16)]
    groups = batches(examples, 4, random.Random(0))
    assert sorted(row.tokens[0] for group in groups for row in group) == list(range(16))
    assert [len({len(row.tokens) for row in group}) for group in groups] == [1] * 4
