"""Spike rasters, membrane potential traces and thresholds by layer, drawn on your own matplotlib axes."""

from snn.plot.layers import membrane, raster, thresholds

__all__ = ["membrane", "raster", "thresholds"]
