"""Gaussian splatting: the trainable model, its rendering, and densification strategies."""

from pointlight.models.splatting.budgeted_growth import BudgetedGrowth
from pointlight.models.splatting.model import GaussianModel
from pointlight.models.splatting.population import Population
from pointlight.models.splatting.rendering import render
from pointlight.models.splatting.strategies import MCMC, CloneAndSplit, Strategy

__all__ = ["MCMC", "BudgetedGrowth", "CloneAndSplit", "GaussianModel", "Population", "Strategy", "render"]
