"""Train a convolutional network on handwritten digits, or on MNIST-format files with --data."""

import argparse
import sys
import time
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import numpy as np
from tqdm import tqdm

import renomlike as rm

Images = tuple[np.ndarray, np.ndarray]


def load_digits() -> tuple[Images, Images]:
    """scikit-learn's 1,797 digits of 8x8 pixels, of which a fixed fifth is held out."""
    try:
        from sklearn import datasets
    except ImportError:
        sys.exit('The digits come with scikit-learn: pip install "renomlike[demo]", or use --data')
    digits = datasets.load_digits()
    order = np.random.default_rng(0).permutation(len(digits.images))
    x, labels = digits.images[order, None].astype(np.float32) / 16, digits.target[order]
    cut = len(x) * 4 // 5
    return (x[:cut], labels[:cut]), (x[cut:], labels[cut:])


def one_blas_thread() -> AbstractContextManager[object]:
    """For the digits, whose products gain nothing from more, and would crawl on a busy machine."""
    from threadpoolctl import threadpool_limits

    return threadpool_limits(1, "blas")


def network(classes: int) -> rm.Sequential:
    layers: list = []
    for channels in (32, 64):
        layers += [
            rm.Conv2d(channels, filter=3, padding=1, ignore_bias=True),
            rm.BatchNormalize(mode="feature", momentum=0.1, initializer=rm.Constant(1)),
            rm.Relu(),
            rm.MaxPool2d(filter=2, stride=2),
        ]
    head = [rm.Flatten(), rm.Dropout(0.25), rm.Dense(128), rm.Relu(), rm.Dense(classes)]
    return rm.Sequential(layers + head)


def accuracy(model: rm.Model, x: np.ndarray, labels: np.ndarray) -> float:
    model.set_models(inference=True)
    guesses = [np.argmax(model(x[i : i + 500]), axis=1) for i in range(0, len(x), 500)]
    model.set_models(inference=False)
    return float(np.mean(np.concatenate(guesses) == labels))


def train(data: Images, test: Images, epochs: int, batch_size: int, low: str | None) -> float:
    """Train a new network, and return its final accuracy on the test images."""
    (x, labels), opt = data, rm.Adam()
    model = network(classes=int(max(labels.max(), test[1].max())) + 1)

    @rm.capture
    def step(x: np.ndarray, labels: np.ndarray) -> rm.Node:
        with model.train(), rm.autocast(low):
            loss = rm.softmax_cross_entropy(model(x), labels)
        loss.grad().update(opt)
        return loss

    for epoch in range(epochs):
        opt.lr = 0.002 * (1 - epoch / epochs)
        batches = np.array_split(np.random.permutation(len(x)), max(len(x) // batch_size, 1))
        progress = tqdm(batches, f"Epoch {epoch + 1}", leave=False, disable=None)
        losses = [step(x[rows], labels[rows]) for rows in progress]
        score = accuracy(model, *test)
        loss = sum(map(float, losses)) / len(losses)
        print(
            f"Epoch {epoch + 1:2}/{epochs}  loss {loss:.4f}  test accuracy {score:.2%}", flush=True
        )
    return score


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m renomlike.demo", description=__doc__)
    parser.add_argument("--data", type=Path, metavar="DIR", help="IDX files, gzipped or not")
    parser.add_argument("--epochs", type=int, default=12, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="default: %(default)s")
    parser.add_argument("--cpu", action="store_true", help="do not use the GPU")
    parser.add_argument("--bfloat16", action="store_true", help="mixed precision on the GPU")
    args = parser.parse_args(argv)
    if args.epochs < 1 or args.batch_size < 2 or not 0 <= args.seed < 2**32:
        parser.error("--epochs must be at least 1, --batch-size at least 2, and --seed from 0")
    try:
        data, test = load_digits() if args.data is None else rm.read_mnist(args.data)
    except (OSError, ValueError) as error:
        sys.exit(str(error))

    rm.set_cuda_active(not args.cpu and rm.has_cuda())
    device = f"GPU ({rm.cuda.device_name()})" if rm.is_cuda_active() else "CPU"
    print(f"Training on the {device} with {len(data[0]):,} images of {data[0].shape[2:]} pixels")
    rm.set_renom_seed(args.seed)
    start, low = time.perf_counter(), "bfloat16" if args.bfloat16 else None
    with nullcontext() if args.data else one_blas_thread():
        score = train(data, test, args.epochs, args.batch_size, low)
    print(f"Test accuracy {score:.2%} after {time.perf_counter() - start:.1f} s on the {device}")


if __name__ == "__main__":
    main()
