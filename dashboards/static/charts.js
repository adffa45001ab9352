// Draws the figures that Python built, in the pages and in the report.
"use strict";

const charts = (() => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const drawn = new WeakMap(); // by plot: its figure
  const latest = new WeakMap(); // by card: the request whose answer it waits for
  const config = { displaylogo: false, displayModeBar: false, showTips: false, showSendToCloud: false };

  function dark() {
    try {
      const chosen = localStorage.getItem("_mlflow_dark_mode_toggle_enabled");
      if (chosen !== null) return chosen === "true";
    } catch {
      // A sandboxed frame has no storage.
    }
    return system.matches;
  }

  function setTheme(isDark = dark()) {
    const theme = isDark ? "dark" : "light";
    if (root.dataset.theme === theme) return;
    root.dataset.theme = theme;
    for (const plot of document.querySelectorAll(".plot")) if (drawn.has(plot)) paint(plot, drawn.get(plot));
  }

  function template() {
    const style = getComputedStyle(document.body);
    const colour = (name) => style.getPropertyValue(`--${name}`).trim();
    const font = { family: style.fontFamily, size: 11, color: colour("faint") };
    const axis = { gridcolor: colour("line"), linecolor: colour("edge"), ticks: "", ticklabelstandoff: 4, title: { font } };
    const strong = { ...font, size: 12, color: colour("text") };
    return {
      layout: {
        font,
        paper_bgcolor: "rgba(0,0,0,0)",
        plot_bgcolor: "rgba(0,0,0,0)",
        xaxis: { ...axis, showline: true },
        yaxis: axis,
        annotationdefaults: { font: strong },
        hoverlabel: { bgcolor: colour("raised"), bordercolor: colour("edge"), font: strong },
      },
    };
  }

  function paint(plot, figure) {
    drawn.set(plot, figure);
    for (const trace of figure.data) {
      if (trace.meta?.log) trace.customdata ??= trace.z.map((row) => row.map((z) => (z === null ? null : 10 ** z)));
    }
    // While the choice is the same, a refresh keeps the zoom.
    const layout = { ...structuredClone(figure.layout), template: template(), uirevision: plot.dataset.choice };
    return Plotly.react(plot, figure.data, layout, config);
  }

  const resized = new ResizeObserver((entries) => {
    for (const { target } of entries) {
      if (drawn.has(target) && target.offsetWidth && target.offsetWidth !== target._fullLayout?.width) {
        paint(target, drawn.get(target));
      }
    }
  });

  function clicked(card, point, open) {
    const plot = card.querySelector(".plot");
    if (card.dataset.chart === "outcomes") return open(point.customdata);
    const layer = drawn.get(plot).layout.meta?.layers?.[point.pointIndex?.[0]];
    const select = card.parentElement.querySelector("select[name=histograms]");
    if (select && [...select.options].some((option) => option.value === layer)) {
      select.value = layer;
      select.dispatchEvent(new Event("change", { bubbles: true }));
      select.closest(".card").scrollIntoView({ block: "nearest" });
    }
  }

  // `source.figure(name, choice, quick)` gives a figure, `source.ready` settles when Plotly is there, and
  // `source.open(address)` follows a link.
  async function draw(card, source, quick = true) {
    const [plot, state] = [card.querySelector(".plot"), card.querySelector(".state")];
    const choice = card.querySelector("select")?.value;
    const request = Promise.all([source.figure(card.dataset.chart, choice, quick), source.ready]);
    latest.set(card, request);
    card.setAttribute("aria-busy", "true");
    card.toggleAttribute("data-draft", !quick);
    let [message, draft] = ["", false];
    try {
      const [figure] = await request;
      if (latest.get(card) !== request) return;
      message = figure.layout.meta?.empty ?? "";
      draft = figure.layout.meta?.draft;
      plot.hidden = Boolean(message);
      if (!message) {
        const first = !drawn.has(plot);
        plot.dataset.choice = `choice ${choice}`;
        await paint(plot, figure);
        if (first) {
          plot.on("plotly_click", (event) => clicked(card, event.points[0], source.open));
          resized.observe(plot);
        }
      }
    } catch (error) {
      if (latest.get(card) !== request) return;
      plot.hidden = true;
      message = `This chart cannot be drawn. ${error.message}`;
    }
    state.textContent = message;
    card.removeAttribute("data-draft");
    card.setAttribute("aria-busy", "false");
    if (draft && latest.get(card) === request) await draw(card, source, false);
  }

  function discard(part) {
    for (const plot of part.querySelectorAll(".plot")) {
      resized.unobserve(plot);
      if (drawn.delete(plot)) Plotly.purge(plot);
    }
  }

  setTheme();
  system.addEventListener("change", () => setTheme());
  addEventListener("storage", () => setTheme());
  return { draw, discard, setTheme };
})();
