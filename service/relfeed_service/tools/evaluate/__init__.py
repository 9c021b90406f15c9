"""`relfeed evaluate`: compares methods on labeled vectors, with a simulated user.

Data flows through the modules in this order:

    loaders     a file -> Dataset
    experiment  Dataset and Protocol -> Experiment, whose trials are the same for every method
    simulation  one trial with one method: feedback rounds, a judge with a budget, or screening
    comparison  every trial with every method -> arrays of measures
    reports     those arrays -> JSON, text tables and plots
"""
