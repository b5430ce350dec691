"""A profile: where jobs run and what they ask for, in submitit's words."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from dist_la.config import Settings, build, merge

Line = Annotated[str, Field(pattern=r"^[^\x00-\x1f\\]*$")]  # a line break would end its #SBATCH comment


class Profile(Settings):
    executor: Literal["slurm", "local"] = "slurm"
    """`local` runs on this machine, in the background, and never requeues."""
    partition: Line | None = None
    """As for sbatch, like the next four."""
    account: Line | None = None
    """Whom to charge."""
    qos: Line | None = None
    """The quality of service."""
    constraint: Line | None = None
    """Features that the nodes must have."""
    exclude: Line | None = None
    """Nodes to avoid."""
    nodes: PositiveInt = 1
    """How many."""
    tasks_per_node: PositiveInt = 1
    """Ranks on each; one per GPU."""
    cpus_per_task: PositiveInt = 1
    """Cores for a rank and its loader workers."""
    gpus_per_node: NonNegativeInt = 0
    """0 trains on the CPU."""
    mem_gb: PositiveFloat | None = None
    """Per node."""
    timeout_min: PositiveInt = 1440
    """The time limit. A job that nears it saves and is requeued."""
    signal_delay_s: int = Field(120, ge=10, le=65_535)
    """How long before the limit the job is told to save."""
    max_failures: PositiveInt = 3
    """A job is no longer requeued once it has ended this many times in a row without saving any progress."""
    setup: tuple[str, ...] = ()
    """Shell lines that run before the job, such as `module load cuda`."""
    additional_parameters: dict[Annotated[str, Field(pattern=r"^[\w-]+$")], Line | None] = Field(default_factory=dict)
    """Any other sbatch options, by their long names. One without a value is a flag."""
    evaluation: dict[str, Any] = Field(default_factory=dict)
    """Any of the above, for evaluations. They start from the rest of the profile, on one node."""

    @property
    def num_ranks(self) -> int:
        return self.nodes * self.tasks_per_node

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.executor == "local" and self.nodes > 1:
            raise ValueError("executor=local has only one node")
        if 0 < self.gpus_per_node < self.tasks_per_node:
            raise ValueError(f"tasks_per_node={self.tasks_per_node} needs as many gpus_per_node")
        if self.signal_delay_s >= 60 * self.timeout_min:
            raise ValueError(
                f"signal_delay_s={self.signal_delay_s} leaves no time within timeout_min={self.timeout_min}"
            )
        return self

    def changed(self, **changes: Any) -> "Profile":
        return build(Profile, merge(self.model_dump(), changes))

    def for_evaluation(self) -> "Profile":
        return self.changed(**{"nodes": 1, **self.evaluation})

    def for_one_process(self) -> "Profile":
        return self.changed(nodes=1, tasks_per_node=1, gpus_per_node=min(1, self.gpus_per_node))
