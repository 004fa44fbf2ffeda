"""Language models beside transformers: ``python -m benchmarks.language [NAME ...]``.

On a GPU, with random bfloat16 weights: ``decode`` for a model of Llama-2-7B's shape, and ``lora``
for a training step of one of Llama-3.2-1B's. On the CPU: ``smollm`` decodes with SmolLM2-135M,
which it downloads. Each side has a process of its own. All get ready at once, and are then timed
in turn.
"""

import argparse
import functools
import math
import multiprocessing
import shutil
import sys
import time

import numpy as np

SEVEN_B = {"max_position_embeddings": 4096, "eos_token_id": None}  # The rest are the defaults.
ONE_B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, FEW, MANY = 128, 20, 148
LORA_BATCH, RANK = (4, 512), 8


def tokens(*shape):
    return np.random.default_rng(0).integers(3, 32000, shape)


def fastest(work, repeats):
    """Seconds, after one call to warm up. ``work`` waits for its result."""
    times = []
    for _ in range(repeats + 1):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def per_token(generate, batch, prompt, few, many):
    """Seconds for each further token, and for the whole call that makes ``many``."""
    ids = tokens(batch, prompt)
    long, short = (fastest(functools.partial(generate, ids, n), 2) for n in (many, few))
    return (long - short) / (many - few), long


class Ours:
    def __init__(self, gpu):
        import renomlike

        self.rm = renomlike
        renomlike.set_cuda_active(gpu)

    def random_model(self, config):
        from renomlike.base.dtypes import bfloat16
        from renomlike.models.llama import Llama
        from renomlike.models.source import Source

        noise = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype(bfloat16())
        pool = np.tile(noise, 256)

        def read(name, shape):
            return pool[: math.prod(shape)].reshape(shape) if shape[1:] else np.ones(shape)

        return Llama(
            Source(Llama.defaults | config, (), read, bfloat16()), "text-generation", False
        )

    def generator(self, config):
        model = self.random_model(config) if config else self.rm.from_pretrained(SMOLLM)
        return lambda ids, n: model.generate(ids, max_new_tokens=n, eos_token_id=None)

    def copy_bandwidth(self):
        import cupy

        a, b = cupy.zeros(1 << 30, np.uint8), cupy.zeros(1 << 30, np.uint8)

        def copy():
            for _ in range(20):
                b.data.copy_from_device_async(a.data, a.nbytes)
            self.rm.cuda.cuDeviceSynchronize()

        return 40 * a.nbytes / fastest(copy, 3)

    def lora_step(self, ids, labels):
        rm = self.rm
        model, opt = rm.add_lora(self.random_model(ONE_B), RANK), rm.AdamW(1e-4)

        def step():
            with model.train():
                loss = rm.softmax_cross_entropy(model(ids).reshape(labels.size, -1), labels)
            loss.grad().update(opt)
            return loss

        return step

    def peak_memory(self):
        import cupy

        return cupy.get_default_memory_pool().total_bytes()


class Transformers:
    def __init__(self, gpu):
        import torch
        import transformers

        self.torch, self.library, self.device = torch, transformers, "cuda" if gpu else "cpu"

    def random_model(self, config):
        with self.torch.device("cuda"):
            settings = self.library.LlamaConfig(**config)
            return self.library.AutoModelForCausalLM.from_config(
                settings, dtype=self.torch.bfloat16
            )

    def generator(self, config):
        """On the GPU the static cache makes transformers compile the step into a CUDA graph."""
        if config:
            model, options = self.random_model(config).eval(), {"cache_implementation": "static"}
        else:
            model = self.library.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
            options = {}
        model.generation_config.eos_token_id = None

        def generate(ids, n):
            ids = self.torch.tensor(ids, device=self.device)
            mask = self.torch.ones_like(ids)
            return model.generate(ids, attention_mask=mask, max_new_tokens=n, **options).cpu()

        return generate

    def copy_bandwidth(self):
        a, b = self.torch.zeros(2, 1 << 30, dtype=self.torch.uint8, device="cuda")

        def copy():
            for _ in range(20):
                b.copy_(a)
            self.torch.cuda.synchronize()

        return 40 * a.nbytes / fastest(copy, 3)

    def lora_step(self, ids, labels):
        torch, model, adapters = self.torch, self.random_model(ONE_B).requires_grad_(False), []

        def adapt(a, b, layer, inputs, y):
            return y + inputs[0] @ (2 * a).to(y.dtype) @ b.to(y.dtype)

        for layer in model.model.modules():
            if isinstance(layer, torch.nn.Linear):
                a = torch.randn(layer.in_features, RANK, device="cuda") / layer.in_features**0.5
                b = torch.zeros(RANK, layer.out_features, device="cuda")
                adapters += a.requires_grad_(), b.requires_grad_()
                layer.register_forward_hook(functools.partial(adapt, a, b))
        opt = torch.optim.AdamW(adapters, 1e-4, fused=True)
        ids, labels = torch.tensor(ids).cuda(), torch.tensor(labels).cuda()

        def step():
            logits = model(ids, use_cache=False).logits.flatten(0, 1)
            loss = torch.nn.functional.cross_entropy(logits, labels)
            del logits
            loss.backward()
            opt.step()
            opt.zero_grad()
            return loss

        return step

    def peak_memory(self):
        return self.torch.cuda.max_memory_reserved()


def decode(side, *batches):
    generate = side.generator(SEVEN_B)
    for batch in batches:
        generate(tokens(batch, PROMPT), MANY)
    yield
    bandwidth = side.copy_bandwidth()
    read = 2 * (32 * (4 * 4096 + 3 * 11008) + 32000) * 4096  # All matrices but the table.
    for batch in batches:
        step, whole = per_token(generate, batch, PROMPT, FEW, MANY)
        yield (
            f"batch {batch}: {1e3 * step:.2f} ms a token, {read / step / bandwidth:.0%} of the "
            f"copy bandwidth of {bandwidth / 1e12:.2f} TB/s; {whole:.2f} s for {MANY} tokens"
        )


def lora(side):
    ids = tokens(*LORA_BATCH)
    step = side.lora_step(ids, np.roll(ids, -1, 1).ravel())
    step().item()
    yield
    seconds = fastest(lambda: [step() for _ in range(5)][-1].item(), 3) / 5
    yield f"{1e3 * seconds:.1f} ms a step, {side.peak_memory() / 2**30:.2f} GiB"


def smollm(side):
    generate = side.generator(None)
    yield
    for batch in 1, 4:
        yield f"batch {batch}: {1e3 * per_token(generate, batch, 32, 2, 26)[0]:.1f} ms a token"


SIDES = {"renomlike": Ours, "transformers": Transformers}
# Each benchmark gets ready, yields, and then yields its findings. transformers compiles its step
# for each batch size, which takes so long that each has a process.
CASES = [
    (decode, "renomlike", 1, 16),
    (decode, "transformers", 1),
    (decode, "transformers", 16),
    *((benchmark, side) for benchmark in (lora, smollm) for side in SIDES),
]


def run(all_ready, turn, benchmark, side, *arguments):
    try:
        findings = benchmark(SIDES[side](gpu=benchmark is not smollm), *arguments)
        next(findings)
    finally:
        all_ready.wait()
    with turn:
        for line in findings:
            print(f"{benchmark.__name__}, {side}, {line}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="any of decode, lora and smollm")
    parser.add_argument("--side", choices=SIDES, help="run only this one")
    arguments = parser.parse_args()
    names = arguments.names or (["decode", "lora"] if shutil.which("nvidia-smi") else ["smollm"])
    cases = [c for c in CASES if c[0].__name__ in names and arguments.side in (None, c[1])]
    if not cases:
        parser.error(f"there is no benchmark {names[0]}")
    context = multiprocessing.get_context("spawn")
    shared = context.Barrier(len(cases)), context.Lock()
    processes = [context.Process(target=run, args=(*shared, *case)) for case in cases]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    sys.exit(any(process.exitcode for process in processes))


if __name__ == "__main__":
    main()
