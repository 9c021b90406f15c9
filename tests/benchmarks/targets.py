"""Compares a benchmark's measurements with their targets."""


def check_minimum(name, value, minimum):
    return name, value, f"at least {minimum:,g}", value >= minimum


def check_maximum(name, value, maximum):
    return name, value, f"at most {maximum:,g}", value <= maximum


def print_results(*checks):
    """Print each check, and return the exit code: 1 if any target is missed."""
    for name, value, target, is_met in checks:
        print(f"{name:80}{round(value, 4):>10,}  {target:18}{'met' if is_met else 'MISSED'}", flush=True)
    return int(not all(is_met for *_, is_met in checks))
