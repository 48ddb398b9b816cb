"""Races /v1/embeddings, through the OpenAI SDK, against sentence-transformers in this process.

python benchmarks/embeddings.py [MODEL] [--rounds N] [--precision int8]
"""

import argparse
import random
import re
import statistics
import time
from pydoc_data.topics import topics

import numpy
from openai import OpenAI
from sentence_transformers import SentenceTransformer

import rushlight

SENTENCES = 1000


def sentences() -> list[str]:
    """From Python's own reference manual, so that nothing is downloaded. They have 3 to 120 words."""
    prose = " ".join(" ".join(topics[name].split()) for name in sorted(topics))
    usable = sorted({each for each in re.split(r"(?<=[.?!]) ", prose) if 3 <= len(each.split()) <= 120})
    return random.Random(0).sample(usable, SENTENCES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()

    texts = sentences()
    library = SentenceTransformer(arguments.model, device="cpu")
    settings = {"device": "cpu", "precision": arguments.precision, "overflow": "truncate"}
    with rushlight.serve(arguments.model, **settings) as server:
        client = OpenAI(base_url=server.base_url, api_key="unused")

        def served(inputs: list[str]) -> numpy.ndarray:
            reply = client.embeddings.create(model=arguments.model, input=inputs)
            return numpy.array([each.embedding for each in reply.data])

        racers = {"Rushlight": served, "sentence-transformers": library.encode}
        seconds: dict[str, list[float]] = {name: [] for name in racers}
        vectors = {name: embed(texts[:32]) for name, embed in racers.items()}  # to warm both up
        for _ in range(arguments.rounds):
            for name, embed in racers.items():
                began = time.perf_counter()
                vectors[name] = embed(texts)
                seconds[name].append(time.perf_counter() - began)

    for name, times in seconds.items():
        print(f"{name}: {SENTENCES / statistics.median(times):.0f} sentences a second")
    leads = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    print(f"lead: {statistics.median(leads):.2f}× ({min(leads):.2f} to {max(leads):.2f})")
    ours, theirs = (each / numpy.linalg.norm(each, axis=1, keepdims=True) for each in vectors.values())
    cosines = (ours * theirs).sum(axis=1)
    print(f"cosine: {cosines.mean():.5f} on average, and {cosines.min():.5f} at worst")


if __name__ == "__main__":
    main()
