"""`auto`: `rule` is the controller, `signals` what it watches, `brakes` what holds it back, `constants` its numbers."""
