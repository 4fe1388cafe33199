"""Normals, surface sampling, tiling, stereo and coordinate frames."""
