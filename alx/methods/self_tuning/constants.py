"""Every number in `auto`. Times are in updates, and all else is a ratio, but for the three guesses at the end.

benchmarks/ablation.py switches each clause off through one of these, and shows what is lost.
"""

# Rates of running means.
QUICK = 0.5  # The trend of v. A value that doubles every few steps leaves no time for more.
FAST = 0.15  # The level of v, over about the time that momentum takes to turn.
SLOW = 0.04  # Whether v keeps its sign, over more than one swing of a loop that rings.
LONG = 0.002  # Scales. Long enough to hold several events of probability 1%, short enough to forget a start.

# The controller.
INTEGRAL_TIME = 50  # Five times the lag of momentum 0.9. A loop is unstable at less than that lag.
HURRY = 5  # The integral runs this much faster again while v keeps its sign, which is no time to ring.
LEAD = 10  # A smooth v is taken as it will be this many steps on, which cancels the lag of momentum.
HOLD = 2  # On the way to a bound from inside, λ is ready before it, with at most this many times the chord.
NEWCOMER = 0.3  # The share of the gain that a row starts with. The others' λ may be far too much for it.
LONGEST_STEP = 2  # A visit to an indexed row stands for at most this many. With more, λ forgets who was long violated.

# The gain.
SHARE = 3  # Outside the bound, the proportional term alone takes λ to this fraction of its ceiling.
IDLE = 0.5  # The part of that scale that is kept while v has no sign, so that a λ of 0 can still rise.
NOISE_MARGIN = 50  # In the end noise moves λ by its own size over this, so the last steps average many batches.
CALM = 0.001  # How fast the gain falls to that: over a run of a few thousand steps.
CALMING_TIME = 1500  # After this it falls ever more slowly, so that a longer run heeds a smaller bias.
DAMPING = 0.1  # The gain falls by up to this much a step while v rings, and recovers as fast while v persists.
CHANCE = 0.4  # The correlation that one series of pure noise shows, in a mean at the FAST rate.
PROMPT = 20  # The gain need not recover for a violation that will be gone in this many steps, or a quarter of the run,
GONE = 1e-3  # or for one that is this share of what it has been.
SLAM = 0.5  # A λ that loses more than this share of itself in one step had been too high.

# The ceiling on λ, in units of the λ at which the penalty's gradient is as large as the loss's.
MARGIN = 0.1  # Over the λ that holds v still. More would drown a noisy loss, and Adam is barely faster for it.
DOUBT = 1  # Added if v is noisy, as its gradient then is too, and seems less opposed than it is.
TRUST = 10  # Added if the loss is smooth and opposes the constraint: it has nothing else to say, to be drowned.
SCHEDULE = 300  # v should fall by a factor e in this time. Networks need about that long to adapt to a constraint.
CATCH_UP = 2  # Added for each factor e by which v is behind that schedule,
MOST_BEHIND = 4  # up to this many. A violation that outlasts that is one that no λ removes.
VANISHING = 10  # A constraint whose gradient has shrunk by more than this is near its own minimum, not in need of λ.
CHORD = 2  # Values alone give the unit as the loss's range over v's. A convex trade ends twice as steep as its chord.
HELD = 0.1  # The persistence below which a bound counts as held: what is left of v is a third of its noise.
UNSEEN_OPPOSITION = 0.6  # Stands in for what only gradients show.

# Outliers and divergence.
OUTLIER = 30  # In RMS. An event of probability 0.1% is this far out, so only rarer ones are cut.
SURGE = 1.2, 4  # A step counts towards divergence if v grows by the first factor, and as the second at most,
DIVERGENCE = 250  # until it has grown by this in a row. Noise does not rise four times running, nor t² this far.
RETREAT = 3  # After which λ is held to this fraction, as it may have overshot the stable range while v grew.
YOUNG = 30  # Before this a surge is the loss's doing.

# Readings.
SPACING = 8  # One is due when the run has grown by this fraction: about 60 in 3,000 steps.
LONGEST_GAP = 200  # Between two. At two backward passes each, that costs under 1%.
URGENT_GAP = 10  # Likewise while the ceiling holds down a λ that the loss does nothing but oppose.
OPPOSED = 0.9  # The opposition that counts as that.

# With no reading, and a loss that is missing or at rest, nothing gives λ a unit. It is searched for.
SEARCH = 0.03  # Each step, the unit goes this share of the way to λ.
FIRST_GUESS = 1e-3  # The penalty λ·|v| at which the search starts.
LAST_GUESS = 1e3  # Where it stops; at its square if v is running away, and at 1 if v does not move at all.
