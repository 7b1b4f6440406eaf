"""Files with rows or columns for each GPU, supply, outlet, feed or phase, and headings as exporters write them."""

import pytest

from slurm_power.errors import SlurmPowerError
from slurm_power.inputs.series.read import SeriesOptions, read_recording
from tests.planning.recordings import START, run

CONFIG = """[[hardware]]
nodes = "n[1-2]"
gpus = 8
gpu_max = 700
overhead = 400
[[device]]
name = "rack"
budget = 14000
nodes = "n[1-2]"
amps = 20
volts = 415
power_factor = 1
"""


def table(headings, *rows, stagger_s=0.0):
    """The rows, twelve times over, with `@` for the time."""
    lines = [
        row.replace("@", f"{START + 10 * step + stagger_s * position:.3f}").replace("$", str(step))
        for step in range(12)
        for position, row in enumerate(rows)
    ]
    return "\n".join([headings, *lines]) + "\n"


def wide(*headings):
    """Its columns hold 100, 200, 300 W and so on."""
    cells = ['"' + heading.replace('"', '""') + '"' for heading in headings]
    return table(",".join(["Time", *cells]), ",".join(["@", *(str(100 * n) for n in range(1, len(headings) + 1))]))


def nvidia_smi(field, *ids, unit=" W"):
    rows = (f"@, {gpu}, NVIDIA H100 80GB HBM3, 6$, {100 * n}.00{unit}, 700.00{unit}" for n, gpu in enumerate(ids, 1))
    return table(f"timestamp, {field}, name, temperature.gpu, power.draw [W], power.limit [W]", *rows, stagger_s=0.007)


@pytest.fixture
def draws(tmp_path):
    def of(text, **options):
        (tmp_path / "p.csv").write_text(text)
        found = {}
        for series in read_recording(tmp_path / "p.csv", SeriesOptions(**options)).series:
            found[series.name] = found.get(series.name, 0) + round(float(series.watts.max()))
        return found

    return of


ONE, TWO = {"": 600}, {"n1": 300, "n2": 700}
DCGM = "DCGM_FI_DEV_POWER_USAGE"
CASES = {
    "index": (nvidia_smi("index", 0, 1, 2), ONE),
    "uuid": (nvidia_smi("uuid", "GPU-a1", "GPU-b2", "GPU-c3", unit=""), ONE),
    "bus": (nvidia_smi("pci.bus_id", "00000000:18:00.0", "00000000:2A:00.0", "00000000:3A:00.0"), ONE),
    "hosts": (table("host,timestamp,index,power.draw", "n1,@,0,100", "n1,@,1,200", "n2,@,0,300", "n2,@,1,400"), TWO),
    "dcgm": (table(f"timestamp,gpu_id,{DCGM},DCGM_FI_DEV_GPU_UTIL", "@,0,250,9$", "@,1,350,8$", stagger_s=0.01), ONE),
    "exporter": (
        table(
            "__name__,Hostname,instance,device,modelName,timestamp,value",
            *(f"{DCGM},n{1 + n // 2},10.0.0.{n // 2}:9400,nvidia{n % 2},H100,@,{100 * n + 100}" for n in range(4)),
            "DCGM_FI_DEV_GPU_TEMP,n1,10.0.0.0:9400,nvidia0,H100,@,61",
            "DCGM_FI_DEV_POWER_MGMT_LIMIT,n1,10.0.0.0:9400,nvidia0,H100,@,700",
        ),
        TWO,
    ),
    "labels": (wide(*(f'{DCGM}{{gpu="{n % 2}", Hostname="n{1 + n // 2}", job="x"}}' for n in range(4))), TWO),
    "instances": (wide('{instance="a:9290"}', '{instance="b:9290"}'), {"a:9290": 100, "b:9290": 200}),
    "milliwatts": (table('Time,"gpu_power_milliwatts{host=""a""}"', "@,600000"), {"a": 600}),
    "sum": (wide("sum(node_watts)"), {"": 100}),
    "sum by": (wide('sum by (rack) (rate(x{job=~"a|b"}[5m]))'), {"": 100}),
    "two sums": (wide("sum(a)", "sum(b)"), {"sum(a)": 100, "sum(b)": 200}),
    "value": (wide("Value"), {"": 100}),
    "metric alone": (wide("ipmi_dcmi_power_consumption_watts"), {"": 100}),
    "series to rows": (table("Time,Metric,Value", "@,n1,300", "@,n2,700"), TWO),
    "phases": (wide("L1 (W)", "L2 (W)", "L3 (W)"), ONE),
    "letters": (wide("A", "B", "C"), ONE),
    "phase words": (wide("Active Power Phase A", "Active Power Phase B", "Active Power Phase C", "Voltage L1"), ONE),
    "phase total": (wide("L1", "L2", "L3", "Total"), {"": 400}),
    "phases of two": (wide(*(f"{pdu} L{n}" for pdu in ("p1", "p2") for n in (1, 2, 3))), {"p1": 600, "p2": 1500}),
    "phase rows": (table("time,phase,kW", "@,A,0.1", "@,B,0.2", "@,C,0.3", "@,Total,0.6"), ONE),
    "phase as meter": (table("time,meter,watts", "@,L1,100", "@,L2,200", "@,L3,300"), ONE),
    "unit first": (wide("kW A", "kW B", "kW C", "kVA Total"), {"": 600_000}),
    "unit alone": (wide("kW"), {"": 100_000}),
    "numbered phases": (wide("P1", "P2", "P3", "P tot"), {"": 400}),
    "phases in Chinese": (wide("A相功率", "B相功率", "C相功率"), ONE),
    "a rack's pdus": (table("time,rack,pdu,watts", "@,r1,A,100", "@,r1,B,200"), {"r1": 300}),
    "total row": (table("time,node,watts", "@,n1,300", "@,n2,700", "@,Total,1000"), TWO),
    "lettered racks": (table("time,rack,watts", "@,A,1", "@,B,2", "@,C,3"), {"A": 1, "B": 2, "C": 3}),
    "amps beside": (wide("L1 kW", "L1 A"), {"": 100_000}),
    "supplies": (wide("n1 PSU1", "n1 PSU2", "n2 PSU1", "n2 PSU2"), TWO),
    "supply columns": (table("host,time,psu1_w,psu2_w", "n1,@,100,200", "n2,@,700,0"), TWO),
    "sensors": (
        table("time,host,sensor,value", "@,a,PS1 Input Power,100", "@,a,PS2 Input Power,200", "@,a,Fan1,9"),
        {"a": 300},
    ),
    "outlets": (table("time,pdu,outlet,watts", "@,n1,1,100", "@,n1,2,200", "@,n1,3,0", "@,n2,1,700"), TWO),
    "feeds": (wide("n1 Feed A", "n1 Feed B", "n2 Feed A", "n2 Feed B"), TWO),
    "gpu columns": (wide("GPU0", "GPU1", "GPU2"), ONE),
    "units": (table("time,node,value,unit", "@,n1,0.3,kW", "@,n2,700,W", "@,n2,230,V"), TWO),
    "nodes called gpu": (wide("gpu01", "gpu02"), {"gpu01": 100, "gpu02": 200}),
    "racks": (wide("Rack A", "Rack B", "Rack C"), {"Rack A": 100, "Rack B": 200, "Rack C": 300}),
    "scripts": (wide("Стойка 1 (Вт)", "机柜二", "Süd (north)"), {"Стойка 1": 100, "机柜二": 200, "Süd (north)": 300}),
    "row numbers": (table("index,time,watts,job", "$,@,600,train"), ONE),
    "average beside a count": (table("time,Average power (W),Samples", "@,600,60"), ONE),
    "average beside a count, long": (table("time,node,Mean watts,Jobs", "@,n1,300,2", "@,n2,700,3"), TWO),
    "module power": (table("timestamp,power.draw.instant [W],module.power.draw.instant [W]", "@,600,850"), ONE),
    "other gpu fields": (table("timestamp,power.management,power.draw.average,pcie.link.width", "@,On,600,16"), ONE),
    "lost gpu": (table("timestamp,index,power.draw", "@,0,400 W", "@,1,200 W", "@5,1,[GPU is lost]"), ONE),
    "meter's other figures": (table("time,Vab,V L1-N,THD,W tot", "@,415,240,3,600"), ONE),
    "meter in French": (table("Horodatage;Puissance active (W);Tension;Courant", "@;600;230;3"), ONE),
    "gpus' other figures": (table("time,gpu0_power,gpu0_mem,gpu1_power,gpu1_mem", "@,200,9000,400,9000"), ONE),
    "units in cells alone": (table("time,n1 (W),n2", "@,300,0.7 kW"), TWO),
    "demand beside phases": (wide("L1 (W)", "L2 (W)", "L3 (W)", "Demand (W)"), ONE),
    "maxima beside readings": (wide("L1 (W)", "L2 (W)", "L3 (W)", "L1 max (W)", "L2 max (W)", "L3 max (W)"), ONE),
    "phases R, S and T": (wide("R (W)", "S (W)", "T (W)"), ONE),
    "phases in Spanish": (wide("Fase R", "Fase S", "Fase T"), ONE),
    "between lines": (wide("L1-L2 (W)", "L2-L3 (W)", "L3-L1 (W)"), ONE),
    "between letters": (wide("AB", "BC", "CA"), ONE),
    "one phase with a unit": (wide("L1 (W)", "L2", "L3"), ONE),
    "demand row": (
        table("time,parameter,value", "@,W L1,100", "@,W L2,200", "@,W L3,300", "@,Peak demand,900", "@,Vab,415"),
        ONE,
    ),
    "racks named like units": (table("time,rack,power", "@,A,1", "@,W,2"), {"A": 1, "W": 2}),
    "Psum": (wide("P1", "P2", "P3", "Psum"), {"": 400}),
    "total in German": (table("time,phase,watts", "@,L1,100", "@,L2,200", "@,L3,300", "@,Gesamt,600"), ONE),
    "grand total": (table("time,n1,n2,Grand Total", "@,300,700,1000"), TWO),
    "total in Russian": (table("time,n1,n2,Итого", "@,300,700,1000"), TWO),
    "total of components": (table("time,total_w,cpu_w,gpu_w", "@,600,100,400"), ONE),
    "bmc beside gpus": (table("time,host,bmc_w,gpu0_w,gpu1_w", "@,a,600,100,200"), {"a": 600}),
    "units under any heading": (table("Zeit;Name;Wert;Einheit", "@;n1;0,3;kW", "@;n2;700;W"), TWO),
    "intervals": (table("Start Time,End Time,Power", "@,@,600"), ONE),
    "names like measures": (wide("volta01", "Utility"), {"volta01": 100, "Utility": 200}),
    "long in Chinese": (table("时间,机柜,功率(W)", "@,n1,300", "@,n2,700"), TWO),
    "numbered racks": (wide("101", "102"), {"101": 100, "102": 200}),
    "total with a name": (table("time,n1,n2,Total IT load", "@,300,700,1005"), TWO),
    "total of totals": (table("time,n1 total,n2 total,Hall total", "@,300,700,1000"), TWO),
    "named total of phases": (table("time,L1,L2,L3,Total IT load", "@,100,200,300,600"), ONE),
    "named total row": (table("time,node,watts", "@,n1,300", "@,n2,700", "@,All nodes,1000"), TWO),
    "one rack's total": (table("time,n1 total,n2", "@,300,700"), TWO),
    "arithmetic with a unit": (table("time,sum(x)/1000 (kW)", "@,0.6"), ONE),
    "arithmetic with units in cells": (table("time,sum(x)/1000", "@,0.6 kW"), ONE),
    "slashes in names": (wide("PDU 1/1", "PDU 1/2"), {"PDU 1/1": 100, "PDU 1/2": 200}),
    "unit in a title": ("Hall 2\nUnit: kW\n" + table("time,n1,n2", "@,0.3,0.7"), TWO),
    "unit in a comment": ("# All values in kW\n" + table("time,power", "@,0.6"), ONE),
    "heading before title": ("Unit: kW\n" + table("time,Power (W)", "@,600"), ONE),
    "rating in a title": ("Unit: PDU-3, rated 20 kW\n" + table("time,power", "@,600"), ONE),
    "loads of phases": (wide("r1 load A", "r1 load B", "r1 load C"), {"r1": 600}),
    "side with a unit": (wide("r1 load A (W)"), {"r1 load A": 100}),
    "colours' letters": (wide("R (W)", "Y (W)", "B (W)"), ONE),
    "colours": (wide("Red phase", "Yellow phase", "Blue phase"), ONE),
    "colour rows": (table("time,phase,watts", "@,R,100", "@,Y,200", "@,B,300"), ONE),
    "banks": (table("time,pdu,Bank,watts", "@,n1,1,100", "@,n1,2,200", "@,n2,1,700", "@,n2,2,0"), TWO),
    "bank columns": (wide("n1 Bank 1", "n1 Bank 2", "n2 Bank 1", "n2 Bank 2"), TWO),
    "circuits": (table("time,panel,circuit,watts", "@,n1,1,100", "@,n1,2,200", "@,n2,1,700"), TWO),
    "mig rows": (
        table(f"time,gpu,GPU_I_ID,GPU_I_PROFILE,{DCGM}", "@,0,1,3g.40gb,400", "@,0,2,1g.10gb,400", "@,1,,,200"),
        ONE,
    ),
    "mig columns": (
        wide(*(f'{DCGM}{{GPU_I_ID="{n}", gpu="0"}}' for n in (1, 2))).replace(",100,200", ",600,600"),
        ONE,
    ),
    "bad quality": (table("time,watts,Quality", "@,600,Good", "@,900,Bad", stagger_s=5), ONE),
    "alarm": (table("time,node,watts,Status", "@,n1,300,OK", "@,n2,700,High Warning"), TWO),
    "validity": (table("time,node,watts,is_valid", "@,n1,300,1", "@,n2,700,1", "@,n3,900,0"), TWO),
    "a column's status": (table("time,n1,n1 status,n10,n10 status", "@,900,stale,700,ok"), {"n10": 700}),
    "status of another thing": (table("time,watts,job status", "@,600,invalid"), ONE),
    "unread part beside a total": (table("time,psu,watts", "@,1,100", "@,2,", "@,total,600"), ONE),
}


@pytest.mark.parametrize("case", CASES)
def test_parts_add_up_and_sources_stay_apart(draws, case):
    text, expected = CASES[case]
    assert draws(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "time,Time Zone,watts\n2026-03-01 09:00,Europe/Berlin,5\n2026-03-01 01:01,-07:00,6\n",
        "time,zone,watts\n2026-03-01 09:00,CET,5\n2026-03-01 10:01,CEST,6\n",
        "time (UTC),tz,watts\n2026-03-01 08:00,Asia/Tokyo,5\n2026-03-01 08:01,Asia/Tokyo,6\n",
        "Time zone: Asia/Tokyo\ntime,watts\n2026-03-01 17:00,5\n2026-03-01 17:01,6\n",
    ],
)
def test_a_zone_in_a_column_or_a_title_places_the_dates(tmp_path, text):
    (tmp_path / "p.csv").write_text(text)
    assert read_recording(tmp_path / "p.csv", SeriesOptions()).span_s == (START, START + 60)


def test_blue_is_the_third_phase(tmp_path):
    (tmp_path / "p.csv").write_text(wide("Phase R", "Phase Y", "Phase B"))
    found = read_recording(tmp_path / "p.csv", SeriesOptions()).series
    assert {series.part: series.watts[0] for series in found} == {"L1": 100, "L2": 200, "L3": 300}


def test_the_configs_names_are_never_taken_for_parts(draws):
    assert draws(wide("gpu0", "gpu1"), known_names=["gpu0", "gpu1"]) == {"gpu0": 100, "gpu1": 200}
    assert draws(wide("A", "B", "C"), known_names=["a", "b", "c"]) == {"A": 100, "B": 200, "C": 300}
    assert draws(wide("0", "1"), known_names=["0", "1"]) == {"0": 100, "1": 200}
    feeds = table("time,rack,feed,watts", "@,r1,A,100", "@,r1,B,200")
    assert draws(feeds, known_names=["r1-A", "r1-B"]) == {"r1-A": 100, "r1-B": 200}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (table("time,card,watts", "@,0,100", "@,1,100"), 'column "card" tells apart'),
        (table("time,card,watts", "@,0,100", "@,1,200", stagger_s=5), 'column "card" tells apart'),
        (table("time,host,rack,watts", "@,poller,r1,100", "@,poller,r2,200"), 'column "rack" tells apart'),
        (table("timestamp,name,power.draw", "@,NVIDIA A40,100", "@,NVIDIA A40,200", stagger_s=0.007), "query index"),
        (table("time,watts", "@,100") + table("time,watts", "@,200").replace(".000", ".900"), "same period several"),
        (table("time,host,metric,value", "@,a,cpu_power,100", "@,a,node_power,900"), "two powers at once"),
        (wide('x{host="a",rail="1"}', 'x{host="a",rail="2"}'), "two powers at once"),
        (table("time,outlet,phase,watts", "@,1,,100", "@,,L1,100"), "one may include the other"),
        (table("time,outlet,watts", "@,1,100", "@,2,200", "@,Inlet,300"), "one may include the other"),
        (table("time,phase,watts", "@,Avg,100", "@,L1,100", "@,L2,100", "@,L3,100"), "one may include the other"),
        (wide("r1 avg (kW)", "r1 max (kW)"), "two powers at once"),
        (wide("Power", "Power.1"), "both head the column watts"),
        (wide("Load (kW)", "Load 2 (kW)"), "both head the column watts"),
        (wide("r1 (kW)", "r2"), '"r2" has no unit'),
        (wide("L1 (kW)", "L2", "L3"), '"L2" has no unit'),
        (wide("% Load"), "no column is headed watts"),
        (wide("ups_load_pct"), "no column is headed watts"),
        (wide("r1 (0.01 kW)"), "not a unit of real power"),
        (table("time,node,value,multiplier", "@,n1,6,1000"), "may scale the readings"),
        (table("time,L1,L2,L3", "@,100,100,"), "has no reading of L3"),
        (wide("0", "1", "2", "3"), "may be parts that add up"),
        (table("Time,Metric,Value", "@,0,100", "@,1,200"), "may be parts that add up"),
        (table("time,n1,n2,n3,Row 1 total", "@,300,700,500,1000"), 'total of "Row 1"'),
        (wide("sum(x)/1000"), ":1: the arithmetic in"),
        (wide('0.001 * x_watts{host="a"}'), "the arithmetic in"),
        (wide("x_milliwatts/1000"), "the arithmetic in"),
        ("Unit: kVA\n" + wide("r1"), ':1: "Unit: kVA" may give'),
        ("Unit: 0.1 kW\n" + wide("r1"), "may give the readings' unit"),
        ("Hall 2\nRated power (kW): 20\n" + wide("r1"), ":2: .* may give the readings' unit"),
        (wide("rack1 load A"), "may be amps"),
        (wide("rack1_a", "rack2_a"), "may be amps"),
        (table("time,watts", *["@,300"] * 4, stagger_s=1), "4 rows at almost the same time"),
        (table("time,watts", "@,300.$", "@,70", stagger_s=5), "2 sources wrote in turn"),
        (table("timestamp,index,power.draw", "@,0,600 W", "@,1,[N/A]"), "has no reading of gpu 1"),
        (table("timestamp,index,power.draw", "@,0,600 W", "@,1,[GPU is lost]"), "has no reading of gpu 1"),
        (table("time,n1 PSU1,n1 PSU2", "@,600,"), "has no reading of n1 psu 2"),
        (table("time,watts,quality", "@,600,0", "@,900,1", stagger_s=5), ':3: quality "1" may mark'),
        (table(f"time,gpu,GPU_I_ID,{DCGM}", "@,0,1,400", "@,0,2,100"), "two different readings"),
        ("time,tz,watts\n2026-03-01 08:00,IST,5\n", ':2: "IST" is not a time zone'),
        (table("time,value,unit", "@,5,kVA"), "no readings of power"),
        (table("time,value,unit", "@,5,horses"), '"horses" is not a unit of real power'),
        (wide('DCGM_FI_DEV_GPU_TEMP{gpu="0"}'), "no column is headed watts"),
        ("time,phase,watts\n0,warmup,1\n10,warmup,1\n100,train,2\n", "at different times only"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_what_could_change_the_meaning_is_never_ignored(draws, text, words):
    with pytest.raises(SlurmPowerError, match=words):
        draws(text)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (CASES["index"][0], ("--budget", "1kW"), [("total", 600, 0.6)]),
        (wide("机柜一", "Стойка 2"), ("--budget", "1kW"), [("机柜一", 100, 0.1), ("Стойка 2", 200, 0.2)]),
        (wide('{instance="n1:9290"}', '{instance="n2:9290"}'), (), [("rack", 300, 0.0209)]),
        (table("time,L1,L2,L3,Total", "@,1000,1000,4000,6000"), (), [("rack", 6000, 0.8347)]),
    ],
    ids=["gpus", "scripts", "grafana", "phases"],
)
def test_headroom_reads_them(tmp_path, capsys, text, options, expected):
    (tmp_path / "p.csv").write_text(text)
    (tmp_path / "site.toml").write_text(CONFIG.replace("14000", "14376"))
    options = options or ("--config", tmp_path / "site.toml")
    _, report, errors = run(capsys, "headroom", "--csv", tmp_path / "p.csv", *options, "--json")
    assert [(row["device"], row["peak_w"], row["load"]) for row in report["devices"]] == expected, errors
