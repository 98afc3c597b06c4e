from my_aggregator import MyAggregator

from us130_app import serve

# Set the hyperparameter `aggregator` to one of these names, or to any of `us130 list`.
OWN_AGGREGATORS = {"my_rule": MyAggregator()}

# What TEST_MODE=true trains, in place of app.yml's defaults. Try {"model": "mlp", "aggregator": "my_rule"}.
TEST_SETTINGS = {}

if __name__ == "__main__":
    serve(OWN_AGGREGATORS, TEST_SETTINGS)
