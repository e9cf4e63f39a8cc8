"""The process that the nodes share: subscription, stage graphs, parameters and diagnostics."""
