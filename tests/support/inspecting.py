"""A circuit for a tiny random model, its readings taken the plain way, and a driver for the app."""

import asyncio
import functools
from contextlib import asynccontextmanager

import torch
from emdash_tui.app import InspectApp
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.contrast import MarkChoice
from emdash_guard.model.sequence import render
from emdash_guard.steering.circuit import Circuit, CircuitNeuron, Dial
from emdash_guard.steering.hooks import Reader, dial_reading


def tiny_circuit(model="tiny", expert=None, **fields):
    neurons = (
        CircuitNeuron(layer=1, index=7, expert=expert, at_mark=1.5, at_contrast=-0.5),
        CircuitNeuron(layer=0, index=3, expert=expert, at_mark=0.1, at_contrast=2.0),
        CircuitNeuron(layer=1, index=20, expert=expert),
    )
    return Circuit(model=str(model), neurons=neurons, dial=Dial(low=0.5, high=0.8), **fields)


def save_any_adapter(base, folder, config):
    """An adapter of any kind, with every weight that it trains moved at random."""
    torch.manual_seed(0)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return folder


@torch.no_grad()
def assert_readings_are_the_models(studied, circuit, passage):
    """Against one uncached pass over the whole text, in which position t decides token t + 1."""
    choice = MarkChoice(studied, BUILT_IN["em_dash"])
    prompt = render(studied.loaded.tokenizer, passage.request).tokens
    deciding = slice(len(prompt) - 1, -1)
    with Reader(studied.layout, circuit.addresses) as reader:
        logits = studied.loaded.model(torch.tensor([[*prompt, *passage.ids]])).logits
        activations = reader.activations()[0, deciding]
    probabilities = logits[0, deciding].softmax(-1)
    expected = {
        "dial": dial_reading(circuit, activations),
        "p_mark": probabilities[:, choice.mark_tokens].sum(-1),
        "p_contrast": probabilities[:, choice.contrast_tokens].sum(-1),
        "probability": probabilities[range(len(passage.ids)), passage.ids],
    }
    for field, values in expected.items():
        found = torch.tensor([getattr(token, field) for token in passage.tokens])
        torch.testing.assert_close(found, values, atol=2e-4, rtol=1e-3)
    found = [[token.activations[str(n)] for n in circuit.addresses] for token in passage.tokens]
    torch.testing.assert_close(torch.tensor(found), activations, atol=2e-4, rtol=1e-3)


class Driver:
    def __init__(self, pilot):
        self.pilot, self.app = pilot, pilot.app
        self.view = self.app.session.view

    @property
    def inspection(self):
        return self.view.inspection

    @property
    def screen(self):
        """The text that a user sees."""
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def messages(self):
        return " ".join(note.message for note in self.app._notifications)

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)
        await self.pilot.pause()

    async def press(self, *keys):
        """Then wait for the model."""
        await self.pilot.press(*keys)
        await self.until(lambda: not self.app.session.jobs.pending)

    async def enter(self, text):
        self.app.focused.value = str(text)
        await self.press("enter")


@asynccontextmanager
async def running(options, opened=None, prompt="", size=(80, 24), wait=True):
    app = InspectApp(options, opened, prompt)
    app.animation_level = "none"
    async with app.run_test(size=size) as pilot:
        await pilot.pause()
        driver = Driver(pilot)
        if wait:
            await driver.press()
        yield driver


def piloted(test):
    """Lets pytest run an async test."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(test(*args, **kwargs))

    return run
