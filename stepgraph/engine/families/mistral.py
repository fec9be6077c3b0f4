"""Mistral. To transformers, one with `layer_types` is a Ministral."""

from stepgraph.engine.families.family import Family

MISTRAL, MINISTRAL = Family("Mistral"), Family("Ministral")
