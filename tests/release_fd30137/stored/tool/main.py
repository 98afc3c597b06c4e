import fd30137_team

from us130_app import serve

# What is predicted, and from what: a Task, a task file, or None for the built-in task. test_data/ must fit it.
TASK = fd30137_team.TASK

# Set the hyperparameter `model` to one of these names, or to one of ours. List them in app.yml's options too.
OWN_MODELS = {"Descent": fd30137_team.Descent}

# Set the hyperparameter `aggregator` to one of these names, or to any of `us130 list`.
OWN_AGGREGATORS = {"FAIR": fd30137_team.FAIR}

# What TEST_MODE=true trains, in place of app.yml's defaults. Try {"model": "mlp", "aggregator": "median"}.
TEST_SETTINGS = {}

if __name__ == "__main__":
    serve(OWN_AGGREGATORS, TEST_SETTINGS, task=TASK, models=OWN_MODELS)
