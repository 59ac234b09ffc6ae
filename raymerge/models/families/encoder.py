"""A text backbone under trained heads: an encoder such as BERT, or a decoder that classifies."""

from raymerge.models.families.family import ModelFamily


class Encoder(ModelFamily):
    pass


FAMILY = Encoder()
