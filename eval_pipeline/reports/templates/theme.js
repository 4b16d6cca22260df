// Applies the saved theme before the first paint. A sandboxed page has no access to storage.
try {
  document.documentElement.dataset.theme = localStorage.getItem("eval-pipeline-theme") ?? "";
} catch {}
