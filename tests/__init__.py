import gc

# Every process of the tests imports this first. Full collections would take a tenth of their time.
gc.set_threshold(*gc.get_threshold()[:2], 300)
