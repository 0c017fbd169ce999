// The status page. What the store sends is only ever set as text, and no name reaches Plotly, which reads markup.

const SHOWN = 50; // entries of a list
const COLOURS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd", "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
const URGENCY = ["refused", "declined", "waiting", "silent", "training", "connected", "finished"];
const COUNTS = /^(val_)?(num_|(down|up)load_bytes$)/;

const byId = (id) => document.getElementById(id);
const make = (tag, textContent, className = "") => Object.assign(document.createElement(tag), { textContent, className });
const nameOf = (run) => run.name ?? run.id;
const when = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "medium" });

let status, timer, drawn;

function duration(seconds) {
  const [size, unit] = [[86400, "days"], [3600, "h"], [60, "min"]].find(([size]) => seconds >= 2 * size) ?? [1, "s"];
  return `${Math.round(seconds / size)} ${unit}`;
}

/** Fills a section's list. `describe` gives an entry's title, its state and a line of details. */
function list(id, entries, describe) {
  const items = entries.slice(0, SHOWN).map(describe).map(([title, state, details]) => {
    const item = make("li", "");
    item.append(...(state ? [make("mark", state, state)] : []), title, make("small", details));
    return item;
  });
  if (entries.length > SHOWN) items.push(make("li", `and ${entries.length - SHOWN} more`));
  const holder = byId(id).querySelector("ul");
  if (holder.textContent !== items.map((item) => item.textContent).join("")) holder.replaceChildren(...items);
  byId(id).hidden = !entries.length && id !== "sites";
}

function showRun() {
  const run = status.runs.find((run) => run.state === "training");
  const stop = status.stopped_by ? ` ${status.stopped_by} has asked it to stop.` : "";
  document.title = byId("study").textContent = status.study;
  byId("now").textContent = run ? `Run “${nameOf(run)}” has done ${run.round} of ${run.last_round} rounds.${stop}` : "No run is training.";
  Object.assign(byId("progress"), { hidden: !run, max: run?.last_round || 1, value: run?.round ?? 0 });
}

function showSites() {
  const counts = URGENCY.map((state) => [status.sites.filter((site) => site.state === state).length, state]);
  byId("counts").textContent = counts.filter(([count]) => count).map((pair) => pair.join(" ")).join(", ");
  byId("filter").hidden = status.sites.length <= SHOWN && !byId("filter").value;
  const sites = status.sites.filter((site) => site.client.toLowerCase().includes(byId("filter").value.toLowerCase()));
  sites.sort((a, b) => URGENCY.indexOf(a.state) - URGENCY.indexOf(b.state));
  list("sites", sites, (site) => {
    const details = [
      site.why,
      `Rounds: ${site.rounds_done} done, ${site.rounds_failed} failed.`,
      site.last_failure && `Last failure: ${site.last_failure}.`,
      site.last_heard && `Heard ${duration(Math.max(status.time - site.last_heard, 0))} ago.`,
    ];
    return [site.client, site.state, details.filter(Boolean).join(" ")];
  });
}

function showCurves() {
  const names = status.runs.flatMap((run) => Object.keys(run.metrics).map((name) => name.replace(/^val_/, "")));
  const metrics = [...new Set(["loss", ...names])];
  const select = byId("metric");
  if (JSON.stringify([...select.options].map((option) => option.value)) !== JSON.stringify(metrics)) {
    const chosen = select.value;
    select.replaceChildren(...metrics.map((name) => new Option(name, name, false, name === chosen)));
  }
  byId("curves").hidden = !names.length;
  if (!window.Plotly || !names.length || drawn === JSON.stringify(status.curves)) return;
  drawn = JSON.stringify(status.curves);
  const runs = status.runs.filter((run) => status.curves.some((curve) => curve.run === run.id));
  const colour = (id) => COLOURS[runs.findIndex((run) => run.id === id)];
  const isHeldOut = (curve) => curve.metric !== select.value;
  const lines = status.curves.map((curve) => ({
    x: curve.rounds,
    y: curve.values,
    mode: curve.rounds.length < 2 ? "markers" : "lines",
    line: { color: colour(curve.run), dash: isHeldOut(curve) ? "dot" : "solid" },
    hovertemplate: "round %{x}: %{y:.4g}<extra></extra>",
  }));
  const axis = { gridcolor: "rgba(136,136,136,0.25)", zeroline: false, fixedrange: true, automargin: true };
  const isShort = status.curves.every((curve) => curve.rounds.at(-1) < 8);
  const layout = {
    margin: { t: 8, r: 8, b: 40, l: 40 },
    showlegend: false,
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { color: getComputedStyle(document.body).color },
    xaxis: { ...axis, title: { text: "rounds completed" }, ...(isShort && { dtick: 1 }) },
    yaxis: axis,
  };
  Plotly.react("chart", lines.reverse(), layout, { displayModeBar: false, responsive: true });
  const keys = runs.map((run) => make("span", nameOf(run)));
  keys.forEach((key, number) => (key.style.borderColor = COLOURS[number]));
  byId("legend").replaceChildren(...keys, make("small", status.curves.some(isHeldOut) ? "Dotted: validation" : ""));
}

function show() {
  showRun();
  showSites();
  showCurves();
  list("waiting", status.waiting, (each) => [each.client, "", `For ${duration(each.seconds)}: ${each.why}`]);
  if (!status.waiting.length && !byId("progress").hidden) list("waiting", ["Nobody"], (text) => [text, "", "just now"]);
  const asked = status.sites.filter((site) => site.approval);
  asked.sort((a, b) => (a.approval === "approved") - (b.approval === "approved"));
  list("approvals", asked, (site) => [site.client, site.approval, `Run ${site.asked_for}`]);
  list("runs", status.runs, (run) => {
    const metrics = Object.entries(run.metrics).filter(([name]) => !COUNTS.test(name));
    const last = metrics.map(([name, value]) => `${name} ${+value.toPrecision(4)}`);
    return [nameOf(run), run.state, [when(run.started), `${run.round} rounds`, ...last].join(" · ")];
  });
  list("events", status.events, (event) => [event.message, "", when(event.time)]);
}

async function refresh() {
  // `fetch` refuses a relative address on a page whose own has a password in it.
  const address = new URL("status", location.origin + location.pathname);
  address.searchParams.set("metric", byId("metric").value || "loss");
  try {
    const response = await fetch(address, { signal: AbortSignal.timeout(20000) });
    if (!response.ok) throw new Error(`status ${response.status}`);
    status = await response.json();
    byId("lost").hidden = true;
    show();
  } catch (error) {
    const since = status ? ` What you see is from ${when(1000 * status.time)}.` : "";
    Object.assign(byId("lost"), { hidden: false, textContent: `The store does not answer (${error.message}).${since}` });
  }
  clearTimeout(timer);
  timer = setTimeout(refresh, document.hidden ? 30000 : 2000);
}

byId("metric").onchange = document.onvisibilitychange = refresh;
byId("filter").oninput = showSites;
window.onload = () => status && showCurves();
refresh();
