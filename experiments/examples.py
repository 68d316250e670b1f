"""Generate the files in examples/, which the manual's commands read. All values are synthetic."""

from pathlib import Path

import numpy as np
import pandas as pd

EXAMPLES_DIRECTORY = Path("examples")


def generate_lever(rng):
    radius, force, angle = rng.uniform([0.1, 1, 0], [2, 50, 2 * np.pi], (2000, 3)).T
    table = pd.DataFrame(
        {"radius": radius.round(2), "force": force.round(1), "angle": angle.round(2)}
    )
    torque = table["radius"] * table["force"] * np.sin(table["angle"])
    return table.assign(torque=(torque + rng.normal(0, 0.2, len(table))).round(2))


def generate_thermistor(rng, row_count=400, resistance_factor=1.0, beta=3950):
    """Return the 10-bit ADC counts of a thermistor in a divider, and the true temperatures."""
    celsius = rng.uniform(-10, 80, row_count)
    ratio = resistance_factor * np.exp(beta * (1 / (celsius + 273.15) - 1 / 298.15))
    adc_counts = 1023 * ratio / (1 + ratio) + rng.normal(0, 0.4, row_count)
    return pd.DataFrame({"adc": adc_counts.round().astype(int), "celsius": celsius.round(2)})


def generate_claims(rng, row_count=4000):
    age = rng.integers(18, 85, row_count)
    power = rng.integers(40, 200, row_count)
    region = rng.choice(["city", "town", "rural"], row_count)
    years = rng.uniform(1, 8, row_count).round(1)
    rate = 0.15 * (1 + 3 * np.exp((18 - age) / 7)) * (power / 100) * (1 + (region == "city") / 2)
    frequency = (rng.poisson(rate * years) / years).round(3)
    return pd.DataFrame(
        {"age": age, "power": power, "region": region, "years": years, "frequency": frequency}
    )


def generate_pump(rng, row_count=2000):
    """Return a pump's readings. In the rows with `fault`, its flow is too low for its speed."""
    speed = rng.uniform(900, 2900, row_count)
    has_fault = rng.random(row_count) < 0.03
    noise = 1 + rng.normal(0, 0.02, (3, row_count))
    columns = {
        "speed": speed.round().astype(int),
        "flow": speed / 50 * noise[0] * np.where(has_fault, rng.uniform(0.5, 0.85, row_count), 1),
        "pressure": (speed / 1000) ** 2 * noise[1],
        "current": (1 + (speed / 1500) ** 3) * noise[2],
    }
    return pd.DataFrame(columns).round(2).assign(fault=has_fault.astype(int))


def generate_demand(rng, hour_count=1440):
    hours = np.arange(hour_count)
    times = pd.Timestamp("2026-03-02") + pd.to_timedelta(hours, "h")
    demand = 50 + 12 * np.sin((hours - 8) * np.pi / 12) - 8 * (times.day_of_week >= 5)
    demand += np.convolve(rng.normal(0, 1, hour_count), 0.8 ** np.arange(20))[:hour_count]
    return pd.DataFrame({"time": times.strftime("%Y-%m-%d %H:%M"), "demand": demand.round(1)})


def generate_gesture(rng, name, sample_count=50):
    """Return one second of a three-axis accelerometer, in thousandths of g."""
    phases = np.linspace(0, 2 * np.pi, sample_count) * rng.uniform(0.8, 1.2) + rng.uniform(0, 6)
    zeros = np.zeros(sample_count)
    motions = {
        "circle": [np.sin(2 * phases), np.cos(2 * phases), zeros],
        "rest": [zeros, zeros, zeros],
        "shake": [np.sin(5 * phases), zeros, np.sin(5 * phases) / 2],
    }
    values = rng.uniform(300, 900) * np.transpose(motions[name]) + [0, 0, 1000]
    values += rng.normal(0, 40, values.shape)
    return pd.DataFrame(values.round().astype(int), columns=["ax", "ay", "az"])


def main():
    rng = np.random.default_rng(0)
    tables = {
        "lever": generate_lever(rng),
        "thermistor": generate_thermistor(rng),
        "thermistor-unit-2": generate_thermistor(rng, 12, resistance_factor=1.03, beta=4050),
        "claims": generate_claims(rng),
        "pump": generate_pump(rng),
        "demand": generate_demand(rng),
    }
    for name in ("circle", "rest", "shake"):
        for index in range(1, 16):
            tables[f"gestures/{name}.{index:02}"] = generate_gesture(rng, name)
    for name, table in tables.items():
        path = EXAMPLES_DIRECTORY / f"{name}.csv"
        path.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(path, index=False)


if __name__ == "__main__":
    main()
