"""From a study file, or from flags alone, to a resolved `Study`."""
