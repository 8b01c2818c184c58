def score(r):
    return 100 - len(r) % 2
