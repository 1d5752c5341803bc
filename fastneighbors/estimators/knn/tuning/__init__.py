"""Selection of the scaling, k and the vote by leave-one-out validation."""
