// Streamlit's navigation drops the URL's parameters. This carries the filter bar's to the next page that has one.
// It is done in the browser, as restoring them afterwards would add an entry to the history and spoil Back.

function carryFilters(pages, parameters) {
  if (window.filtersAreCarried) return;
  window.filtersAreCarried = true;
  const hasBar = (path) => pages.includes(path.split("/").pop() || ".");
  let chosen = [];
  const remember = () => {
    if (hasBar(location.pathname))
      chosen = [...new URLSearchParams(location.search)].filter(([name]) => parameters.includes(name));
  };
  const follow = (event) => {
    remember();
    const link = event.target.closest("a[data-testid*=Nav], a[data-testid=stTopNavDropdownLink]");
    if (!link || !hasBar(link.pathname) || !chosen.length || event.ctrlKey || event.metaKey || event.shiftKey) return;
    event.preventDefault(); // Streamlit's own handler would go there without the filters
    event.stopPropagation();
    history.pushState({}, "", `${link.pathname}?${new URLSearchParams(chosen)}`);
    dispatchEvent(new PopStateEvent("popstate"));
    link.closest("[data-testid=stSidebar]")?.querySelector("[data-testid=stSidebarCollapseButton] button")?.click();
  };
  document.addEventListener("click", follow, true);
}
