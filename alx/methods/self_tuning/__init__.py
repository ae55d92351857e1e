"""`auto`. `rule` is the controller, `signals` what it watches, `units` its scale, and `brakes` what holds it back."""
