"""Image captioning: a timm encoder, and a decoder that writes words."""
