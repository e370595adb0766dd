"""Fails as it would on Windows: collate_fn cannot be sent to a spawned worker.

It asks for spawn itself, so that the fault shows on every system.
"""

import argparse

import torch
from torch.utils.data import DataLoader

PROMPTS = ["a photo of a dog", "a red barn", "the dog in snow", "a barn at night"] * 8


def main(args):
    torch.manual_seed(0)
    words = sorted({word for prompt in PROMPTS for word in prompt.split()})
    vocabulary = {word: number for number, word in enumerate(words)}

    def collate_fn(prompts):
        # Short prompts are padded with their last word.
        rows = [[vocabulary[word] for word in prompt.split()] for prompt in prompts]
        ids = [(row + row[-1:] * args.length)[: args.length] for row in rows]
        return torch.tensor(ids), torch.tensor([int("dog" in prompt) for prompt in prompts])

    loader = DataLoader(PROMPTS, batch_size=4, collate_fn=collate_fn, num_workers=1)
    model = torch.nn.EmbeddingBag(len(vocabulary), 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=2.0)
    for step, (ids, labels) in enumerate(loader):
        loss = torch.nn.functional.cross_entropy(model(ids), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    torch.multiprocessing.set_start_method("spawn")
    parser = argparse.ArgumentParser()
    parser.add_argument("--length", type=int, default=5)
    main(parser.parse_args())
