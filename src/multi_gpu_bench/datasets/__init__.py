"""MNIST, CIFAR-10 and input pipelines that can be timed."""
