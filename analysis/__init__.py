"""Tables in, tables and figures out. Every function takes a run, or a DataFrame with the names of its columns.

>>> analysis.main_effects(factorbench.load("runs/interconnect-cpu-001"))   # doctest: +SKIP
>>> analysis.main_effects(table, response="seconds", factors=["link"], block="day")   # doctest: +SKIP
"""

from factorbench.analysis.effects import interactions, main_effects, simple_effects
from factorbench.analysis.figures import forest_plot, interaction_plot
from factorbench.analysis.variance import anova, variance_components

__all__ = [
    "anova",
    "forest_plot",
    "interaction_plot",
    "interactions",
    "main_effects",
    "simple_effects",
    "variance_components",
]
