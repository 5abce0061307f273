"""Engines that fit the models. Everything here works on arrays."""
