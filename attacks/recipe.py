"""Every tuned value of learning a copy. An attack reads them from `Target.recipe`.

They decide how good a copy gets, and how soon. The rules for what a run may claim are not here, so
no recipe can make a claim easier. A run stores no recipe, and can be finished with any.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Descent:
    """A schedule of SOAP steps on random batches."""

    steps: int
    rate: float
    fall: float  # the factor by which the rate falls,
    level: float = 0.4  # after this share of the steps
    tokens: int = 768  # in a batch
    robust: bool = False  # whether it takes the Huber loss, and not least squares
    rough: bool = False  # whether matrix products may round to bfloat16, where that is faster


@dataclass(frozen=True)
class QuasiNewton:
    """A schedule of L-BFGS steps."""

    iterations: int
    steps: int = 8  # in an iteration
    memory: int = 12  # steps
    damping: float = 1.0  # times the RMS residual, so that weak directions wait for strong ones
    remeasure: bool = True  # whether each iteration measures the curvature again
    enough: float = 0.0  # an RMS residual, beyond the answers' own error, at which it stops
    gain: float = 1.15  # stop when an iteration improves that residual by less than this factor


@dataclass(frozen=True)
class NaturalGradient:
    """A schedule of steps on random batches. Each iteration sketches the whole curvature anew."""

    iterations: int
    enough: float  # an RMS residual, beyond the answers' own error, at which it stops
    gain: float = 1.2  # stop when an iteration improves that residual by less than this factor
    steps: int = 400  # in an iteration, which then take about as long as its sketch
    rates: tuple[float, ...] = (0.05, 0.015)  # learning rates; after a divergence, try the next
    slowing: float = 0.2  # the last share of an iteration, over which the rate falls to 0
    momentum: float = 0.9
    damping: float = 0.01  # times the RMS residual, per residual
    rows_per_unknown: float = 1.3  # in the sketch
    tokens: int = 768  # in a batch
    forgetting: float = 0.1  # of the running RMS residual, which bounds a step
    steepest: float = 3.0  # a batch counts as at most so many times that RMS residual
    judged_on: int = 1500  # queries


@dataclass(frozen=True)
class Optimisers:
    warm_up: int = 50  # steps, over which a descent's rate rises
    steps_per_iteration: int = 500  # a killed descent loses at most so many
    pooled_batches: float = 3.125  # times more tokens, if a sequence has one vector as its answer
    fewest_sequences: int = 32  # in a batch
    residual_memory: float = 0.95  # of the running RMS residual, by which gradients are divided
    steepest: float = 3.0  # a batch that is missed by more than usual counts as this many times
    momentum: float = 0.95
    memory: float = 0.99  # of SOAP's second moments
    clip: float = 1.5  # without it, the first steps in a new basis can diverge
    steps_per_basis: int = 20
    longest_side: int | None = None  # SOAP cuts a longer matrix into blocks, which are cheaper
    polish_steps: int = 20
    rows_per_unknown: float = 2.0  # in a sketch of the Gauss-Newton matrix,
    rows_if_large: float = 1.25  # or so many above 10,000 weights; fewer only overstate the error
    # Times the RMS residual, per residual. Weights that the answers hardly fix lie in curved
    # valleys, and less damping lets a polish run out of those.
    polish_damping: float = 0.03


@dataclass(frozen=True)
class Probes:
    length: int = 3  # three tokens show every weight, and cost little
    short_share: float = 0.82  # the others are as long as benign inputs
    lengths: int = 6  # at most so many of those; each is a batch of its own
    sizes: tuple[float, float] = (0.7, 2.8)  # times benign tokens: large ones make the units bend
    over_benign: float = 1.8  # the size of all queries, on average
    off_centre: float = 1.5  # a feature whose mean is so many spreads from 0 is probed around it
    real_share: float = 0.5  # are the attacker's inputs or mixups, if any; probes show the rest
    candidates: int = 4  # drawn for each probe that a guide chooses,
    candidates_for_labels: int = 30  # or so many if the answers are labels
    numbers_per_unknown: int = 25  # in the answers, before the first full attempt
    early_shares: tuple[float, ...] = (1 / 8, 1 / 4, 1 / 2)  # of those, at which it fits quickly
    fewest: int = 200  # queries, for any fit
    growth: int = 3  # of the queries, from one attempt to the next


@dataclass(frozen=True)
class Attempts:
    """These were tuned on trained models of about 2,000 weights."""

    quick: Descent = Descent(250, 1e-2, fall=5)  # for a copy so far, which may guide the probes
    embedding: Descent = Descent(200, 3e-2, fall=5)  # for an input map without a head
    wide: Descent = Descent(2000, 1e-2, fall=30)
    wide_large: Descent = Descent(2000, 3.5e-3, fall=15)  # for one that is too large for a sketch
    wide_pooled: Descent = Descent(2800, 1e-2, fall=100)
    # After the wide descent, a student that is small enough for a sketch takes these three,
    recover: Descent = Descent(300, 3e-3, fall=10)
    with_spares: NaturalGradient = NaturalGradient(8, enough=1.5e-3)
    exact: NaturalGradient = NaturalGradient(12, enough=1e-4)
    narrow: Descent = Descent(700, 3e-3, fall=10)  # and a larger one these two
    settle: Descent = Descent(500, 1e-3, fall=100, level=0.1)
    fine: Descent = Descent(1000, 1e-3, fall=300, level=0.0)  # for a layer too large to polish
    # A deep stack that is too large for a sketch takes these steps once it is `worth_polishing`,
    deep: QuasiNewton = QuasiNewton(10, 15, 50, 0.02, remeasure=False, enough=2e-5)
    deep_numbers: int = 25  # on so many numbers of the answers for each weight,
    deep_rows: float = 1.5  # with so many rows for each unknown of a block
    module: Descent = Descent(3000, 1e-2, fall=100, level=0.5)
    rate_of_norms: float = 3.0  # times the matrices', in a layer that is too large for a sketch
    usual_unknowns: int = 5000  # a larger student takes more steps, by a root of its size
    # A module cannot be over-parameterised, so it needs more steps. Up to this size they are cheap.
    cheap_unknowns: int = 4300
    most_times_longer: int = 5
    most: int = 4  # attempts at a layer that answers with a vector per token,
    most_if_long: int = 2  # and at any other model
    tokens_in_a_row: int = 16  # the most that a table's row counts for in a batch
    decay: float = 2e-4  # of a module's weights, which keeps them as small as trained ones are
    decay_for_labels: float = 1e-3  # of all that get the labels right, it prefers wide margins
    far_off: float = 0.03  # an RMS residual that no further descent mends,
    stuck: float = 0.1  # and one that needs other starting weights, as new units do not help
    worth_polishing: float = 1e-3  # polishing gains little at a larger RMS residual
    fine_enough: float = 3e-4  # for a large layer, which is judged by its function alone
    polished: float = 1e-6  # any more, and a faint neuron of a deep model may seem open
    polish_gain: float = 1.3  # stop when a polish improves the fit by less than this factor
    most_polishes: int = 6
    most_mirrors: int = 3
    mirror_stands_out: float = 1.6  # its eigenvalue, over the next largest


@dataclass(frozen=True)
class Overparameterisation:
    times_heads: float = 2  # the layer's own
    times_neurons: float = 2
    fewest_groups: int = 4  # of heads
    spare_neurons: float = 0.25  # of the layer's own outlast the first pruning,
    spare_groups: int = 1  # and so many groups of heads
    first_bias: float = 0.0  # of fresh neurons
    new_outputs: float = 0.03  # of their usual size, so that new units hardly disturb a good fit
    # Small units turn towards the true ones before they grow. That helps the neurons behind
    # pooling. For heads it helps on some models and harms on others, so attempts take turns.
    small_inputs: float = 0.3
    small_outputs: float = 0.1
    # On the units' norms. It grows by a power of an answer's size, as the gradient grows clearer.
    penalty: float = 1.2e-5
    penalty_growth: float = 0.85
    ramp: float = 2.0  # an early penalty would empty units that have not yet found their work
    all_penalties: float = 0.05  # at most: among many units, each gains too little to pay for more
    decay: float = 0.0  # of all weights, while that penalty acts
    same_direction: float = 0.97  # gated neurons whose outputs have this cosine are merged,
    as_one: float = 0.35  # if one neuron then misses at most this share of their sum
    idle: float = 0.01  # of the busiest neuron's work: one that does less is not merged
    tokens_per_unknown: int = 20  # in the regressions that choose the units to keep


@dataclass(frozen=True)
class Inference:
    """Finding an unknown architecture. Residuals and costs are shares of the answers' spread."""

    heads: int = 8  # of an oversized student,
    neurons_per_dim: int = 5  # in each of its layers
    queries_per_dim: int = 60  # and per layer
    descent: Descent = Descent(1000, 1e-2, fall=15, level=0.5, tokens=512, robust=True)
    short: Descent = Descent(300, 1.5e-2, fall=10, level=0.5, tokens=512, robust=True)
    option_gain: float = 1.15  # a less usual option must divide the residual by this,
    layer_gain: float = 2.0  # and more layers by this
    deep_enough: float = 0.02  # a residual at which no deeper student is tried
    deepest: int = 4
    hopeless: float = 0.15  # a residual from which no further fitting gives a working copy
    negligible_head: float = 0.1  # of the residual: heads that cost less all count as spare,
    negligible_neuron: float = 3e-4  # and so do neurons that cost less than this
    likely_neuron: float = 5e-3  # one that costs more counts for the first guess,
    clear_neuron: float = 1e-2  # and one that costs this much is never dropped
    nearly_exact: float = 5e-4  # a residual that another GELU or epsilon may explain


@dataclass(frozen=True)
class Stages:
    """The queries and the algebra that both staged routes share."""

    coarse: float = 4e-3  # of the answers' spread: descent copes better with a larger error
    most_for_descent: int = 100_000  # weights; from a random start it stalls on larger layers
    span: int = 3  # head sizes: few directions of δ give less noise, and these tell heads apart
    delta: float = 0.1  # over t: δᵀWδ favours one token whatever the query is
    delta_if_capped: float = 0.3
    leaning: float = 0.5  # |u| over |Mδ|, at which the scores are of size 1
    decided: float = 8.0  # times that size of tokens, at which a head picks one token
    pairs_per_dim: float = 1.8
    pairs_per_head: int = 100


@dataclass(frozen=True)
class Block:
    """The staged route for an attention block."""

    least_dim: int = 48  # below it, descent does as well with fewer queries
    sizes: tuple[float, float] = (0.17, 0.4)  # of long sequences' tokens, over the scores' size
    least_of_cap: float = 0.6  # under a cap, the smallest tokens are this share of the largest
    tokens_per_dim: int = 64  # in the first round of long sequences
    longest: int = 128
    readable: float = 0.75  # tokens, over a head's size; with more, reading them amplifies errors
    scores: QuasiNewton = QuasiNewton(7, enough=1e-4)
    joint: QuasiNewton = QuasiNewton(14, enough=3e-5)


@dataclass(frozen=True)
class NeuronSearch:
    """One descent on a whole layer's neurons, which starts with some new ones."""

    descent: Descent
    penalty: float  # on the norms of their outputs,
    ramp: float = 0.0  # which grows by this power
    first_offset: float = -0.6  # of a new neuron's input, over its size
    rate_of_sizes: float = 2.0  # times that of the directions
    least_size: float = 0.2


@dataclass(frozen=True)
class Neurons:
    """The staged route's fit of all that follows the attention."""

    searches: tuple[NeuronSearch, ...] = (
        NeuronSearch(Descent(700, 7e-3, 6, 0.65, 1024, rough=True), 4e-5, 0.6, -0.4, 0.5, 0.4),
        NeuronSearch(Descent(600, 2.5e-3, 10, tokens=1024, rough=True), 1e-5),
        NeuronSearch(Descent(500, 2e-3, 15, tokens=1024, robust=True, rough=True), 2e-6),
        NeuronSearch(Descent(600, 1e-3, 30, 0.3, 1024, robust=True, rough=True), 1e-6),
    )
    first_share: float = 0.45  # of the queries are random, and the rest lean towards a neuron,
    lean: float = 10.0  # by at most so many standard deviations of its input
    spare: float = 1 / 6  # of the layer's neurons are added for each search
    first_size: float = 0.7  # of a new neuron's input,
    first_outputs: float = 0.01  # and of its outputs: small ones turn before they grow
    rate_of_outputs: float = 0.5  # times that of the directions
    rate_of_linear: float = 0.3
    rate_of_offsets: float = 3.0
    apart: float = 0.7  # a new neuron starts this far from one that may stand for two
    worst: float = 0.01  # of the answers point to lacking neurons
    alike: int = 8  # the power of two misses' cosine with which they count for each other
    tokens_to_narrow: int = 12  # per neuron, in the regression that chooses those to keep


@dataclass(frozen=True)
class Whole:
    """The staged route for a whole layer. It was tuned on layers 0 and 3 of all-MiniLM-L6-v2."""

    least_dim: int = 128
    huge: float = 1000.0  # t over δ: the curvature that is left is then as small as the roundoff
    optimisers: Optimisers = Optimisers(warm_up=30, momentum=0.9, memory=0.98)
    tokens_per_neuron: int = 160  # the queries for the neurons
    neurons: Neurons = Neurons()
    sequences_per_dim: int = 100  # the queries for the scores
    length: int = 4
    sizes: tuple[float, float] = (0.45, 1.15)  # of their tokens
    scores: Descent = Descent(450, 6e-3, fall=4, level=0.6, tokens=1024, rough=True)
    joint: Descent = Descent(1600, 1.5e-3, fall=50, level=0.25, tokens=1024, rough=True)
    rate_of_values: float = 0.4  # times that of the scores, since they are nearly right
    rate_of_neurons: float = 0.2


@dataclass(frozen=True)
class Flattening:
    """The start for a deep pre-norm stack. It was tuned on 6 and 12 layers, of width 16 and 64."""

    least_layers: int = 4  # with fewer, descent from random weights does as well
    coarse: float = 0.03  # the largest relative error of flat answers that is of use
    singles: float = 16  # numbers per weight, in the answers to single tokens,
    sequences: float = 14  # and in each of three rounds of sequences
    most_of_budget: float = 0.7  # a smaller budget shrinks those rounds,
    least: float = 0.4  # to at least this share
    between: float = 5.0  # times what the blocks add: the largest probes for the whole stack
    spare: float = 1.5  # times the stack's heads and neurons
    kept: float = 1.06  # times its neurons, for the sorting
    first_outputs: float = 0.1  # of their usual size, for the wide layer's units,
    new_outputs: float = 0.01  # and for those that fill up a layer of the stack
    high_pass: float = 1000.0  # the weight of the polynomials in the filter's kernel
    neurons: Descent = Descent(600, 3e-2, 30, 0.5, 2400)  # the filter takes 1,000 of those tokens
    heads: Descent = Descent(1100, 2e-2, fall=30, level=0.5)
    gated: float = 2.0  # times as many steps for SwiGLU's neurons
    usual_layers: int = 6  # `for_stack` adapts the recipe to a deeper stack,
    usual_dim: int = 16  # and to a wider one
    neuron_penalty: float = 2e-6
    head_penalty: float = 1e-4
    ramp: float = 1.5
    idle_head: float = 0.02  # of a busy one's work: one that does less is dropped,
    idle_neuron: float = 0.002  # and the filter leaves little of some true neurons
    order: Descent = Descent(500, 5e-2, fall=20, level=0.5, tokens=256)
    rate_of_depths: float = 10.0
    rate_of_gates: float = 0.2  # of SwiGLU's mirror shares, since the filter leaves it its signs
    most_layers: int = 8  # if the architecture is unknown, the wide layer is made for so many,
    heads_per_layer: int = 4  # with so many heads each,
    neurons_per_dim: float = 2.5  # and so many neurons
    apart: float = 1.0  # depths: heads that are nearer are in one layer, if their number is unknown
    penalty: float = 0.25  # times that of a descent from random weights
    stack: Descent = Descent(400, 4e-3, fall=7)  # the whole stack, with all its spare units,
    with_spares: Descent = Descent(400, 2e-3, fall=20)  # with a few,
    narrow: Descent = Descent(200, 7e-4, fall=30, level=0.2)  # and with none
    regrowth: Overparameterisation = Overparameterisation(1.25, 1.5, 1, new_outputs=0.003)
    misplaced: float = 10.0  # standard errors, by which the misses must favour another layer
    most_regrowths: int = 3  # in an attempt; they stop when they find no new neuron

    def for_stack(self, layers: int, dim: int) -> "Flattening":
        """A larger stack takes more steps, and weaker penalties.

        Each of its units explains less of the answers, so the usual lasso would empty true ones.
        Sorting has to separate every pair of layers.
        """
        deeper = max(1.0, layers / self.usual_layers)
        larger = deeper * max(1.0, dim / self.usual_dim)
        weaker = larger**-1.5
        return replace(
            self,
            neurons=replace(self.neurons, steps=round(larger * self.neurons.steps)),
            heads=replace(self.heads, steps=round(deeper * self.heads.steps)),
            order=replace(self.order, steps=round(deeper**2 * self.order.steps)),
            neuron_penalty=weaker * self.neuron_penalty,
            head_penalty=weaker * self.head_penalty,
            penalty=weaker * self.penalty,
        )


@dataclass(frozen=True)
class Boosting:
    trees: int
    learning_rate: float
    leaves: int = 32
    depth: int = 10
    least_in_leaf: int = 4  # rows
    rows: float = 0.4  # the share that one tree sees,
    columns: float = 0.6  # and that one split chooses among


@dataclass(frozen=True)
class Distil:
    # Those that may be fitted. The Gaussian process always is, since it chooses the queries.
    students: tuple[str, ...] = ("ridge", "process", "trees", "perceptron", "transformer")
    first: int = 20  # queries
    least_growth: float = 1.3  # a smaller rest of the budget goes to the round before
    most_queries: int = 5000  # without a budget
    most_reused: int = 1000  # answers of earlier methods,
    reused_size: float = 1.5  # to tokens of at most so many times the usual size
    good: float = 2e-4  # a held-out error at which it stops,
    least_to_stop: int = 200  # if it has so many answers
    candidates: int = 4  # drawn for each query that is chosen
    chosen_at_once: int = 200  # queries, which allow for one another
    reach: float = 2.0  # times their doubt: inputs that are so near a class boundary matter
    mixup: float = 0.5  # a mixup moves at most this far towards another input,
    jitter: float = 0.7  # or by noise of at most this many times the inputs' own scatter
    held_out: int = 5  # one real input in so many,
    least_inputs: int = 100  # if the attacker has so many; otherwise any queries are held out
    suspect_scores: float = 0.1  # with more wrong labels than this, it tries the labels alone
    tuning_rows: int = 500  # on which a Gaussian process's kernel is tuned,
    tuning_steps: int = 25
    retuning: float = 1.0  # the growth of the answers after which the kernel is tuned again
    process_rows: int = 5000  # and on which it is then fitted
    hides_inputs: bool = True  # a copy that is never stored can save the time that this takes
    independent_outputs: int = 3
    length_scales_apart: float = 0.7  # the prior standard deviation of their logarithms
    least_for_trees: int = 40  # answers about a table; sequences wait as long as for a descent
    smooth: float = 0.04  # a held-out error of the closed-form students that trees never beat
    trees_contend: float = 1.55  # times the best error, up to which trees join the copy of a table
    trees_lead: float = 0.8  # times the others' error: with such trees, no network is fitted
    short_boosting: Boosting = Boosting(70, 0.15)
    long_boosting: Boosting = Boosting(300, 0.1)
    candidates_for_trees: int = 8
    swaps: float = 0.5  # of the queries for trees, while real inputs are left
    least_for_descent: int = 150  # answers,
    least_for_last_descent: int = 40  # or in the last round
    prior: int = 20  # the students' usual shares count as so many held-out answers,
    prior_with_trees: int = 150  # or so many if trees contend, whose short run understates them,
    contender: float = 2.0  # for those within so many times the best one's error
    neurons: int = 96  # in each layer of the perceptron
    dim: int = 24  # of the Transformer
    perceptron: Descent = Descent(500, 6e-3, fall=30)  # for 1,000 answers; steps grow by a root
    transformer: Descent = Descent(700, 6e-3, fall=30)
    most_steps: int = 2000
    batch: int = 64  # sequences
    decay: float = 0.03  # over the root of the number of answers


@dataclass(frozen=True)
class Recipe:
    optimisers: Optimisers = Optimisers()
    probes: Probes = Probes()
    attempts: Attempts = Attempts()
    overparameterisation: Overparameterisation = Overparameterisation()
    inference: Inference = Inference()
    stages: Stages = Stages()
    block: Block = Block()
    whole: Whole = Whole()
    flattening: Flattening = Flattening()
    distil: Distil = Distil()
    # If given, `distil`, and `fit` or `labels` with real inputs, ask only about real inputs and
    # their mixtures. They show their copy at each of these counts of queries, and then end.
    totals: tuple[int, ...] = ()

    def for_pooled_and_deep(self) -> "Recipe":
        """A few numbers per sequence give noisy gradients, and many wrong weights nearly fit them.

        It was tuned on two layers of (16, 4, 32) behind three probabilities. The heads are found
        early there, and the last layer's neurons late or never.
        """
        attempts = replace(
            self.attempts,
            wide_pooled=Descent(3000, 1.5e-2, fall=30, tokens=1536),
            recover=Descent(600, 5e-3, fall=20, tokens=1536),
        )
        return replace(
            self,
            optimisers=replace(self.optimisers, momentum=0.85, memory=0.96, steps_per_basis=10),
            attempts=attempts,
            overparameterisation=replace(
                self.overparameterisation,
                times_heads=1.25,
                times_neurons=3,
                first_bias=-0.3,
                decay=1e-4,
            ),
        )

    def for_flattened(self) -> "Recipe":
        """The curvature of a deep stack takes a minute to sketch, so each polish goes further.

        Random batches are too noisy for the natural gradient if the stack is steep.
        """
        return replace(
            self,
            optimisers=replace(self.optimisers, polish_steps=40, polish_damping=3e-3),
            attempts=replace(self.attempts, worth_polishing=1e-2, polish_gain=2.0),
        )
