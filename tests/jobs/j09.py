import torch
from torch.utils.data import DataLoader, Dataset


class Words(Dataset):
    def __init__(self, words):
        def encode(word):
            return [ord(letter) - 96 for letter in word[:4]]

        self.rows = [encode(word) for word in sorted(words, key=lambda word: (len(word), word))]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def collate(self, rows):
        return torch.tensor([row + [0] * (4 - len(row)) for row in rows])


def main():
    dataset = Words(["one", "small", "step", "for", "a", "very", "tiny", "model"])
    loader = DataLoader(dataset, batch_size=4, num_workers=1, collate_fn=dataset.collate)
    weight = torch.zeros(4, requires_grad=True)
    total = 0
    for step, batch in enumerate(loader, 1):
        loss = (batch.float() @ weight - 1).pow(2).mean()
        (grad,) = torch.autograd.grad(loss, weight)
        weight.data -= 1e-6 * grad
        total += step * int(batch.sum())
    print("result", total)


if __name__ == "__main__":
    main()
