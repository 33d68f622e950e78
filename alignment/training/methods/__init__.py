"""Methods that change how a step is taken. Each is a mixin that comes before a stage's trainer."""
