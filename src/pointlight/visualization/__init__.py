"""`show`, colormaps, image grids, and the browser and SIBR viewers."""
