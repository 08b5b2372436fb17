import torch


class Net(torch.nn.Module):
    input_size = 8

    def __init__(self, width):
        super().__init__()
        self.head = torch.nn.Linear(3, width)

    def forward(self, images):
        return self.head(images.mean((2, 3))).sum(1)
