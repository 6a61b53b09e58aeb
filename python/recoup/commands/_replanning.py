"""The arguments that `recoup plan` and `recoup report` share: a profile, and what to change."""

from __future__ import annotations

import argparse
import dataclasses

from .. import profiles
from ..errors import ArgumentError
from ..profiles.profile import MOST_BYTES, WEIGHTS, Link, Policy, Profile
from ..settings import (
    OFFLOAD_POLICIES,
    POLICIES,
    parse_budget,
    parse_capacity,
    parse_choice,
    parse_n_layer,
    parse_share,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="as handle.save_profile writes it")
    parser.add_argument("--budget", help="such as 22GiB, +2GiB, 90%% or min; implies --policy auto")
    parser.add_argument("--policy", help=f"{', '.join(POLICIES)} (default: the profile's)")
    add_policy_arguments(parser)
    parser.add_argument("--weights", help=f"{', '.join(WEIGHTS)} (default: the profile's)")
    parser.add_argument("--no-offload", action="store_true", help="plan without any tier")
    parser.add_argument(
        "--offload-rate",
        metavar="SIZE",
        help="plan with one tier that moves so much a second, such as 20GB",
    )
    parser.add_argument("--offload-budget", metavar="SIZE", help="the capacity of each tier")


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--p", help="the share of blocks, for fraction and the offload policies")
    parser.add_argument("--n-layer", "--n_layer", metavar="N", help="for block_skip")


def policy_arguments(args: argparse.Namespace) -> tuple[float | None, int | None]:
    return (
        None if args.p is None else parse_share(args.p),
        None if args.n_layer is None else parse_n_layer(args.n_layer),
    )


def parse_size(flag: str, text: str) -> int:
    size = parse_capacity(flag, text)
    if not size:
        raise ArgumentError(f"{flag}={text!r} must be a size above zero, such as '20GB'.")
    return min(size, MOST_BYTES)


def load(args: argparse.Namespace) -> Profile:
    """The profile, with the policy, the budget and the tiers that the arguments ask for."""
    profile = profiles.load(args.file)
    name = args.policy or (profile.policy.name if args.budget is None else "auto")
    p, n_layer = policy_arguments(args)
    policy = Policy(
        parse_choice("--policy", name, POLICIES),
        profile.policy.p if p is None else p,
        n_layer or profile.policy.n_layer,
    )
    links = _links(profile.links, args)
    if policy.name in OFFLOAD_POLICIES and not links:
        raise ArgumentError(
            f"the policy {policy.name} needs a tier. Describe one with --offload-rate."
        )
    if args.weights is not None:
        profile = profile.with_weights(parse_choice("--weights", args.weights, WEIGHTS))
    if profile.weights == "stream" and not (links or profile.home):
        raise ArgumentError("streamed weights need a tier. Describe one with --offload-rate.")
    budget = profile.budget if args.budget is None else parse_budget(args.budget)
    return dataclasses.replace(profile, policy=policy, budget=budget, links=links)


def _links(links: tuple[Link, ...], args: argparse.Namespace) -> tuple[Link, ...]:
    if args.no_offload:
        return ()
    if args.offload_rate is not None:
        rate = parse_size("--offload-rate", args.offload_rate.removesuffix("/s"))
        links = (Link("tier", MOST_BYTES, rate, rate),)
    capacity = parse_capacity("--offload-budget", args.offload_budget)
    if capacity is None:
        return links
    if not links:
        raise ArgumentError("the profile has no tier to cap. Describe one with --offload-rate.")
    # The user stated this capacity, so plans may use all of it.
    return tuple(dataclasses.replace(link, capacity_bytes=capacity, frugal=False) for link in links)
