"""A network without the MLP units that were added so that a group would divide its width."""

from dataclasses import replace

from mlxq.converters.padding import UNPADDED_WIDTH, resized_mlp
from mlxq.errors import MlxqError
from mlxq.network.build import Network


def unpadded(network: Network) -> Network:
    """Return the network with the source's own weights and config. `model` stays as it is."""
    config = dict(network.config)
    width, padded = config.pop(UNPADDED_WIDTH, None), config.get("intermediate_size")
    if width is None:
        return network
    if type(width) is not int or type(padded) is not int or not 0 < width <= padded:
        raise MlxqError(f"config.json: {UNPADDED_WIDTH} must be at most intermediate_size.")
    weights = {name: resized_mlp(name, t, width) for name, t in network.weights.items()}
    return replace(network, weights=weights, config=config | {"intermediate_size": width})


def parameter_count(network: Network) -> int:
    """Return the count without padding, which would flatter the bits per weight."""
    return sum(tensor.size for tensor in unpadded(network).weights.values())
