"""From images to a posed scene."""
