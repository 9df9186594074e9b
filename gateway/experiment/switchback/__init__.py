"""A/B tests in which the whole fleet alternates between two arms, because policies that share replicas interfere."""
