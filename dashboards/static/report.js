// The report: unpacks Plotly and the figures from the file itself.
(() => {
  async function unpack(id) {
    const packed = Uint8Array.from(atob(document.getElementById(id).textContent), (sign) => sign.charCodeAt(0));
    return new Response(new Blob([packed]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
  }

  const figures = unpack("figures").then(JSON.parse);
  const ready = unpack("plotly").then((text) => {
    document.head.append(Object.assign(document.createElement("script"), { textContent: text }));
  });

  function draw(card) {
    const stream = card.closest("[data-stream]").dataset.stream;
    const nothing = { layout: { meta: { empty: "No layer was recorded." } } };
    const figure = async (name, choice) => (await figures)[stream][name][choice ?? ""] ?? nothing;
    return charts.draw(card, { ready, figure });
  }

  function show() {
    const chosen = document.getElementById("stream")?.value;
    for (const part of document.querySelectorAll("[data-stream]")) {
      part.hidden = chosen !== undefined && part.dataset.stream !== chosen;
      if (!part.hidden) part.querySelectorAll("[data-chart]").forEach(draw);
    }
  }

  // In MLflow's sandboxed frame a link does nothing, or blanks the frame.
  if (window.origin === "null" && window.top !== window) {
    for (const link of document.querySelectorAll("a[data-uri]")) {
      link.replaceWith(Object.assign(document.createElement("code"), { textContent: link.dataset.uri }));
      document.getElementById("no-links").hidden = false;
    }
  }
  document.addEventListener("change", ({ target }) => (target.id === "stream" ? show() : draw(target.closest(".card"))));
  show();
})();
