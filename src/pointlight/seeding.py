"""Seeds derived from a key such as (seed, step, rank), independent of any generator's state."""

import hashlib

import torch


def derive_seed(*key: int | str) -> int:
    """Returns a 63-bit seed that depends only on `key`, such as `(seed, "shuffle", epoch)`."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


def seeded_generator(*key: int | str, device: torch.device | str = "cpu") -> torch.Generator:
    """Returns a new generator on `device` whose seed depends only on `key`."""
    return torch.Generator(device).manual_seed(derive_seed(*key))


def seed_default_generators(*key: int | str, device: torch.device) -> None:
    """Seeds torch's default generators for the CPU and for `device` from `key`."""
    seed = derive_seed(*key)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
