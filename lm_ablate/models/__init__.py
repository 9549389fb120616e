"""The registry of objectives, backbones and optimisers: building, saving and loading."""
