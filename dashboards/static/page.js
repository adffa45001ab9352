// Fetches a page's content, draws its charts, and keeps both fresh while a run trains.
"use strict";

(() => {
  const REFRESH_MS = 5000;
  const root = document.documentElement;
  const view = root.dataset.view;
  const query = new URLSearchParams(location.search);
  const tab = window.frameElement ? parent.gradhealthTab : undefined; // set if we are inside MLflow's page
  let content = {};
  let sent = new Map(); // by part: its HTML as the server last sent it
  let timer;

  if (tab) {
    root.classList.add("embedded");
    const follow = () => charts.setTheme(parent.document.body.classList.contains("dark-mode"));
    new MutationObserver(follow).observe(parent.document.body, { attributeFilter: ["class"] });
    follow();
  }

  async function ask(path, extra = {}) {
    const asked = new URLSearchParams(query);
    for (const [name, value] of Object.entries(extra)) if (value !== undefined) asked.set(name, value);
    const headers = query.get("workspace") ? { "X-MLFLOW-WORKSPACE": query.get("workspace") } : {};
    // From the origin, since a fetch refuses an address that has a password in it.
    const address = new URL(`api/${path}?${asked}`, location.origin + location.pathname);
    const response = await fetch(address, { headers }).catch(() => {
      throw new Error("The server does not answer. Check that it is running.");
    });
    const answer = await response.json().catch(() => null);
    if (response.ok && answer) return answer;
    const advice = { 401: "Log in again.", 403: "Ask for read permission." }[response.status] ?? "Its log has the cause.";
    const error = new Error(answer?.message ?? `The server answered ${response.status}. ${advice}`);
    throw Object.assign(error, { refused: response.status < 500 });
  }

  function open(address) {
    const url = new URL(address, location.href);
    const name = url.pathname.split("/").pop();
    if (tab) tab.open(name, url.searchParams, content.experiment_id);
    else location.assign(url);
  }

  let plotly;
  const source = {
    open,
    figure: (name, choice, quick) =>
      content.figures?.[name] ??
      ask(`${view}/figure`, { name, choice, version: content.version, quick: quick ? "1" : undefined }),
    // Only once the verdict is on show, since the browser stands still while it reads this script.
    get ready() {
      return (plotly ??= new Promise((resolve, reject) => {
        const onerror = () => reject(new Error("Plotly did not load. Reload the page."));
        const script = Object.assign(document.createElement("script"), { onload: resolve, onerror });
        script.src = root.dataset.plotly;
        document.head.append(script);
      }));
    },
  };

  // Replaces only the parts that changed, so that focus, zoom and choices outlive a refresh.
  function place(html) {
    const main = document.querySelector("main");
    const fresh = Object.assign(document.createElement("template"), { innerHTML: html }).content;
    const parts = [...fresh.querySelectorAll("[data-part]")];
    const now = new Map(parts.map((part) => [part.dataset.part, part.outerHTML]));
    const opened = [...main.querySelectorAll("details[open]")].map((details) => details.id);
    const focused = document.activeElement?.id;
    if (!sent.size || String([...sent.keys()]) !== String([...now.keys()])) {
      charts.discard(main);
      main.replaceChildren(fresh);
    } else {
      for (const part of parts.filter(({ dataset }) => sent.get(dataset.part) !== now.get(dataset.part))) {
        const old = main.querySelector(`[data-part=${part.dataset.part}]`);
        charts.discard(old);
        old.replaceWith(part);
      }
    }
    sent = now;
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    if (focused) document.getElementById(focused)?.focus({ preventScroll: true });
    for (const select of main.querySelectorAll("[data-chart] select")) {
      const wanted = query.get(select.name);
      if ([...select.options].some((option) => option.value === wanted)) select.value = wanted;
    }
    table.show();
  }

  async function load() {
    const trouble = document.getElementById("trouble");
    clearTimeout(timer);
    try {
      const [before, fresh] = [content, await ask(view)];
      content = fresh;
      trouble.hidden = true;
      document.title = `${content.title} · Gradient health`;
      if (content.html !== before.html || content.version !== before.version) {
        place(content.html);
        await Promise.all([...document.querySelectorAll("[data-chart]")].map((card) => charts.draw(card, source)));
      }
    } catch (error) {
      if (error.refused || !content.html) {
        charts.discard(document);
        document.querySelector("main").replaceChildren();
        [content, sent] = [{ experiment_id: content.experiment_id }, new Map()];
      }
      trouble.querySelector("h2").textContent = `This page cannot be ${content.html ? "refreshed" : "shown"}`;
      trouble.querySelector("p").textContent = error.message;
      const plain = new URLSearchParams([...query].filter(([name]) => ["run_id", "workspace"].includes(name)));
      const hidden = !error.refused || !(query.has("baseline") || query.has("stream"));
      Object.assign(document.getElementById("plain"), { href: `${view}?${plain}`, hidden });
      trouble.hidden = false;
    }
    clearTimeout(timer);
    if (content.live) timer = setTimeout(refresh, REFRESH_MS * (view === "experiment" ? 3 : 1));
  }

  function refresh() {
    if (document.hidden) timer = setTimeout(refresh, REFRESH_MS);
    else load();
  }

  document.addEventListener("change", ({ target }) => {
    const card = target.closest("[data-chart]");
    if (!card && target.id !== "stream") return;
    query.set(card ? target.name : "stream", target.value);
    history.replaceState(null, "", `?${query}`);
    if (card) charts.draw(card, source);
    else load();
  });
  document.addEventListener("submit", (event) => {
    event.preventDefault();
    const chosen = [...query].filter(([name]) => name !== "baseline").concat([...new FormData(event.target)]);
    open(`${view}?${new URLSearchParams(chosen)}`);
  });
  document.addEventListener("click", (event) => {
    if (event.target.matches("#trouble button")) return load();
    const address = event.target.closest("a")?.getAttribute("href") ?? "";
    const plainClick = !(event.ctrlKey || event.metaKey || event.shiftKey);
    if (tab && plainClick && /^(run|compare|experiment)\?/.test(address)) {
      event.preventDefault();
      open(address);
    }
  });
  addEventListener("DOMContentLoaded", load);
})();
