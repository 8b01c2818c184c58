def score(r):
    return 1.0
