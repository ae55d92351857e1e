"""Every number in `auto`. Times are in updates, and all else is a ratio, but for the two guesses at the end.

benchmarks/ablation.py switches each clause off through one of these, and shows what is lost.
"""

# Rates of running means.
QUICK = 0.5  # A trend. A value that doubles every few steps leaves no time for more.
FAST = 0.15  # The level of v, over about the time that momentum takes to turn.
SLOW = 0.04  # Whether v keeps its sign, over more than one swing of a loop that rings.
LONG = 0.002  # Scales. Long enough to hold several events of probability 1%, short enough to forget a start.

# What counts as noise.
FAINT = 0.01  # Changes under this share of v are not rough. They are rounding, or the jitter of an optimizer at rest.

# The controller.
INTEGRAL_TIME = 50  # Five times the lag of momentum 0.9. A loop is unstable at less than that lag.
HURRY = 3  # The integral runs this much faster again while v keeps its sign, if it is smooth or has fallen back inside.
LEAD = 20  # v is taken as it will be this many steps on: the lag of momentum, and as long again to stop in.
ROUGH_LEAD = 5  # In its place if v's changes are noise, which a longer lead would turn into a λ for a slack row.
FORESIGHT = 2  # But no further than it takes v to change by this many times its size: a third of a swing.
HOLD = 2  # On the way to a bound from inside, λ is ready before it, with at most this many times the chord.
NEWCOMER = 0.3  # The share of the gain that a row starts with. The others' λ may be far too much for it.
LONGEST_STEP = 2  # A visit to an indexed row stands for at most this many. With more, λ forgets who was long violated.
LEAP = 5  # A change of this many usual ones is no step's doing. Neither the lead nor an equality's term answers it.

# The gain.
ARRIVED = 0.4  # The share of steps with a λ from which v has reached its bound. A λ that rings is on for half.
OUTSIDE = 0.33  # v is outside in full once its level is this share of its size, which that of noise seldom is.
SHARE = 3  # Outside the bound, the proportional term alone takes λ to this fraction of its ceiling.
IDLE = 0.05  # The share of the unit that is kept while v has no sign, so that a λ of 0 can still rise.
JOLT = 1.5  # One step's change in v moves λ by its own size over this, at most. More would drown the loss under Adam.
CALMING = 75  # Under noise alone the gain falls as 1 / (1 + t / this), so that λ averages ever more batches.
RECOVERY = 0.1  # The gain rises by up to this much a step while v persists,
DAMPING = 0.2  # and falls twice as fast while it rings, since ringing grows by itself.
CHANCE = 0.35  # The ringing that noise alone may show: two and a half standard deviations.
CREEP = 0.02  # It rises slower for a violation that is mostly gone, lest that set off ringing, down to this share.

# The ceiling on λ, in units of the λ at which the penalty's gradient is as large as the loss's.
MARGIN = 0.1  # Over the λ that holds v still. More would drown a noisy loss, and Adam is barely faster for it.
DOUBT = 1  # Added if v is noisy, as its gradient then is too, and seems less opposed than it is.
TRUST = 10  # Added if the loss is smooth and opposes the constraint: it has nothing else to say, to be drowned.
LATE = 0.1  # A noisy v that stalls earns that trust too, once this far behind: more than its noise would put it.
SCHEDULE = 300  # v should fall by a factor e in this time. Networks need about that long to adapt to a constraint.
CATCH_UP = 2  # Added for each factor e by which v is behind that schedule,
MOST_BEHIND = 4  # and up to this many factors. A violation that outlasts that is one that no λ removes.
HELD = 1  # The calm from which a bound counts as held. A bias of a sixth of the noise never lets it come.
UNMET = 0.33  # The persistence from which the ceiling binds in full: v's mean is then most of its noise.

# The unit.
VANISHING = 10  # A constraint whose gradient has shrunk by more than this is near its own minimum, not in need of λ.
CHORD = 2  # Values alone give the unit as the loss's range over v's. A convex trade ends twice as steep as its chord.
FLAT = 0.05  # At the loss's own minimum the gradients give a unit of 0. It is at least this share of the chord.
UNSEEN_OPPOSITION = 0.6  # Stands in for what only gradients show.
SMOOTHNESS = -0.2, 0.05  # A loss's steadiness from which it starts to be smooth, and is. Noise has −0.3 ± 0.14.

# Outliers and divergence.
OUTLIER = 30  # In RMS. An event of probability 0.1% is this far out, so only rarer ones are cut.
WARY = 2.0  # In its place after a divergence, whose readings must not pass for the usual size.
SURGE = 1.2, 16  # A step counts towards divergence if v grows by the first factor, and as the second at most,
DIVERGENCE = 250  # until it has grown by this in a row. No one outlier does that, nor t².
RETREAT = 3  # After which λ is held to this fraction, as it may have overshot the stable range while v grew.
YOUNG = 50  # Before this a surge is the loss's doing.

# Readings.
SPACING = 8  # One is due when the run has grown by this fraction: about 55 in 3,000 steps.
LONGEST_GAP = 200  # Between two. At two passes each, that costs 1%.

# With no reading, and a loss that is missing or at rest, nothing gives λ a unit. It is searched for.
UNPUSHED = 3  # Updates before the search starts. They show whether the loss moves by itself, even after a rate of 0.
SEARCH = 0.03  # Each step, the unit goes this share of the way to λ.
RACING = 1.5  # A young v over this many times its RMS runs away by itself, and the unit grows as fast.
FIRST_GUESS = 1e-3  # The penalty Σ λ·|v| at which the search starts.
LAST_GUESS = 1e3  # Where it stops; at 1 if v does not move at all.
