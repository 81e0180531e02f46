"""What per-request scales, the dial and the guard add to a decode step, at Qwen3-8B's sizes.

    python benchmarks/steering_overhead.py

With a GPU (45 GB), whole steps are timed in turn and each is set against the plain step of its
round. With a CPU, the operations are timed alone. vLLM itself is not needed.
"""

import argparse
import random
import re
import string
import time

import numpy as np
import torch
from steering_overhead_step import RandomModel, Sizes, activation
from torch.utils._python_dispatch import TorchDispatchMode
from vllm_emdash.buffers import DialReader, Strengths
from vllm_emdash.neurons import DenseMute

from emdash_guard.markers.built_in import BUILT_IN
from emdash_guard.measuring.corpus import text_splits
from emdash_guard.steering.circuit import Circuit, CircuitNeuron
from emdash_guard.steering.guard.drafts import Draft, joined_words
from emdash_guard.steering.guard.runner import Guard
from emdash_guard.steering.vocabulary import Vocabulary

BATCHES = (1, 4, 16, 64, 128, 256)
BIASED_TOKENS = 44
# How many of Qwen's tokens hold each mark.
MARKED = {"—": 44, "–": 7, "―": 3, "--": 198, "-": 1935, ":": 538, ";": 703}


def qwen_like_vocabulary(size):
    letters = random.Random(0)

    def word():
        return "".join(letters.choices(string.ascii_lowercase, k=letters.randint(2, 7)))

    marked = [mark + word() for mark, count in MARKED.items() for _ in range(count)]
    words = [letters.choice(("", " ")) + word() for _ in range(size - 256 - len(marked))]
    single_bytes = [bytes([byte]) for byte in range(256)]
    return Vocabulary((*single_bytes, *(text.encode() for text in marked + words)), {})


def entries_of(sizes, layer):
    how = {"scale": -0.5, "at_mark": 1.0, "at_contrast": 0.0}
    return [CircuitNeuron(layer=layer, index=at, **how) for at in (3, sizes.neurons // 2)]


def make_mute(sizes, strengths, layer=0):
    return DenseMute(entries_of(sizes, layer), range(sizes.neurons), strengths.per_token)


def make_dial(sizes, strengths, layers):
    """The mutes of these layers, which now keep their readings, and what gathers them."""
    mutes = {layer: make_mute(sizes, strengths, layer) for layer in layers}
    circuit = Circuit(model="random", neurons=[e for n in layers for e in entries_of(sizes, n)])
    return mutes, DialReader(circuit, list(mutes.values()), strengths.per_token)


def word_guard_microseconds():
    """For each token of ordinary text, spelt a word a token, with 1,190 stock words and phrases."""
    words = re.findall(r" ?\w+|\W", " ".join(sample.text for sample in text_splits().test))
    pieces = {word: number for number, word in enumerate(dict.fromkeys([",", "—", *words]))}
    guard = Guard(Vocabulary(tuple(word.encode() for word in pieces), {}), len(pieces), "cpu")
    listed = joined_words([BUILT_IN["stock_words"], BUILT_IN["stock_phrases"]])
    draft = Draft(guard, [], dashes=True, words=listed)
    draft.add(0)
    start = time.process_time()
    for word in words:
        draft.add(pieces[word])
    return 1e6 * (time.process_time() - start) / len(words)


def make_logit_bias(batch, device):
    tokens = torch.arange(256, 256 + BIASED_TOKENS, device=device).repeat(batch, 1)
    amounts = torch.full(tokens.shape, -100.0, device=device)
    return lambda logits: logits.scatter_add_(1, tokens, amounts)


def gpu_steps(model, guard, batch, device="cuda"):
    """Each variant's whole step, by name. Half the rows are muted, and all are guarded."""
    from vllm_emdash.guard_rows import GuardRows

    sizes, slots = model.sizes, torch.arange(batch, device=device)
    tokens = torch.randint(sizes.vocabulary, (batch,), device=device)
    strengths = Strengths(batch, max(BATCHES), torch.bfloat16, torch.device(device))
    prose, flag = GuardRows(guard, batch), GuardRows(guard, batch)
    for slot in range(batch):
        strengths.admit(slot, 1 - slot % 2)
        prose.admit(slot, "redirect", [ord("a")], 1)
        flag.admit(slot, "redirect", list(b"a so"), 1, retries=True)
    prose.flush()
    flag.flush()
    first, later = torch.zeros_like(slots), torch.ones_like(slots)
    prose.apply(torch.zeros(batch, sizes.vocabulary, device=device), slots, tokens, first)
    plain, few, every = (
        model.captured(tokens, {layer: make_mute(sizes, strengths) for layer in layers})
        for layers in ((), range(sizes.layers)[-12:], range(sizes.layers))
    )
    reading_mutes, dial = make_dial(sizes, strengths, range(sizes.layers)[-12:])
    with_dial = model.captured(tokens, reading_mutes)
    batch_layout = np.arange(batch), np.ones(batch, dtype=int)

    def step(forward, process=None, temperature=None):
        def run():
            if forward is not plain:
                strengths.lay_out(*batch_layout)
            logits = forward()
            if process or temperature:  # vLLM makes this copy for any processing at all
                logits = logits.float()
            if process:
                process(logits)
            if temperature:
                logits.div_(temperature)
            torch.argmax(logits, -1, out=tokens)

        return run

    def guarded(logits):
        highest = logits.amax(-1)
        (prose.apply(logits, slots, tokens, later) >= highest).to("cpu", non_blocking=True)

    def guarded_and_read(logits):
        guarded(logits)
        dial.read(slots).to("cpu", non_blocking=True)

    return {
        "plain": step(plain),
        "plain again": step(plain),
        "mute 12 layers": step(few),
        "mute all": step(every),
        "logit_bias": step(plain, make_logit_bias(batch, device)),
        "guard": step(plain, guarded),
        "both": step(few, guarded),
        "dial unread": step(with_dial),
        "all three": step(with_dial, guarded_and_read),
        "most banned": step(plain, lambda logits: flag.apply(logits, slots, tokens, first)),
        "T plain": step(plain, temperature=0.7),
        "T all three": step(with_dial, guarded_and_read, temperature=0.7),
    }


def time_in_turn(steps, rounds):
    """Milliseconds per round, by name. Steps are queued without waiting, in a shuffled order."""
    marks, order, shuffler = {name: [] for name in steps}, list(steps), random.Random(0)
    for _ in range(rounds):
        shuffler.shuffle(order)
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            steps[name]()
            end.record()
            marks[name].append((start, end))
    torch.cuda.synchronize()
    return {name: np.array([a.elapsed_time(b) for a, b in pairs]) for name, pairs in marks.items()}


def gpu_launches(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def on_gpu(sizes, guard, options):
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, context {options.context}")
    print("Greedy, or with a temperature (T). Percentages are added to the plain step.")
    model = RandomModel(sizes, max(BATCHES), options.context, "cuda")
    for batch in reversed(BATCHES):
        steps = gpu_steps(model, guard, batch)
        time_in_turn(steps, 5)
        times = time_in_turn(steps, options.rounds)
        if batch == max(BATCHES):
            print_row("batch", steps)
        print_row(batch, [added(times, name) for name in steps])
    print_row("launches", [gpu_launches(step) for step in steps.values()])


def added(times, name):
    base = "T plain" if name.startswith("T ") else "plain"
    if name == base:
        return f"{np.median(times[name]):.2f} ms"
    return f"{np.median(times[name] / times[base]) - 1:+.2%}"


class Launches(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operation, _types, arguments=(), keywords=None):
        self.count += not operation.is_view
        return operation(*arguments, **keywords or {})


def cpu_operations(sizes, guard, batch):
    """The guard is the PyTorch form here: its Triton kernel would only be interpreted."""
    strengths = Strengths(batch, batch, torch.float32, torch.device("cpu"))
    mute, bias = make_mute(sizes, strengths), make_logit_bias(batch, "cpu")
    gate_and_up, logits = (
        torch.randn(batch, 2 * sizes.neurons),
        torch.randn(batch, sizes.vocabulary),
    )
    mutes, dial = make_dial(sizes, strengths, [0])
    down = torch.randn(sizes.hidden, sizes.neurons)
    states = torch.full((batch,), guard.start("redirect", []))
    return {
        "act + down": lambda: activation(gate_and_up) @ down.T,
        "activation": lambda: activation(gate_and_up),
        "with mute": lambda: activation(gate_and_up, mute),
        "with dial": lambda: activation(gate_and_up, mutes[0]),
        "dial read": lambda: dial.read(torch.arange(batch)),
        "argmax": lambda: logits.argmax(-1),
        "logit_bias": lambda: bias(logits),
        "guard": lambda: guard.apply(logits, states),
    }


def on_cpu(sizes, guard):
    print(
        f"CPU, {torch.get_num_threads()} threads, torch {torch.__version__}, uncompiled; CPU time"
    )
    for batch in BATCHES:
        operations = cpu_operations(sizes, guard, batch)
        if batch == min(BATCHES):
            print_row("batch", operations)
        print_row(batch, [f"{cpu_milliseconds(run):.3f} ms" for run in operations.values()])
    print_row("launches", map(cpu_launches, operations.values()))


def cpu_milliseconds(run):
    times = []
    for _ in range(7):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return 1000 * min(times)


def cpu_launches(run):
    with Launches() as launches:
        run()
    return launches.count


def print_row(label, cells):
    print(f"{label:>8}", *(f"{cell:>15}" for cell in cells), flush=True)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--context", type=int, default=512, help="cached tokens per request")
    parser.add_argument("--rounds", type=int, default=60)
    options, sizes = parser.parse_args(), Sizes()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    guard = Guard(qwen_like_vocabulary(sizes.vocabulary), sizes.vocabulary, device)
    if device == "cuda":
        on_gpu(sizes, guard, options)
    else:
        on_cpu(sizes, guard)
    print(
        f"Taking tokens back: {word_guard_microseconds():.0f} µs a token, on the scheduler's CPU."
    )


if __name__ == "__main__":
    main()
