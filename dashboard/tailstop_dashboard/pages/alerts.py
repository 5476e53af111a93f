def show(*a):
    pass
